"""Filling templates, and items of any kind as cards. All text is escaped, all pictures embedded."""

import base64
import io
import wave
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from acclimate.console import amount, counted, warn
from acclimate.data.items import Items
from acclimate.files import write_bytes
from acclimate.modalities.base import Shown
from acclimate.modalities.reading import modality_of, reader_of
from acclimate.models.formats import InputFormat

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("acclimate.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["percent"] = lambda share, digits=0: f"{share:.{digits}%}"
_TEMPLATES.filters["counted"] = counted
_TEMPLATES.filters["amount"] = amount
TOLERATED: type[Exception] = Exception


@contextmanager
def dispensable(part: str) -> Iterator[None]:
    """Turn a fault in one part of the report into a warning, so that the run survives it."""
    try:
        yield
    except TOLERATED as error:
        warn(f"The report's {part} could not be made. {type(error).__name__}: {error}")


def section_templates() -> dict[str, str]:
    """Return each section's template by the section's name, in the page's order."""
    paths = _TEMPLATES.list_templates(filter_func=lambda path: path.startswith("sections/"))
    return {Path(path).stem.partition("-")[2]: path for path in paths}


def filled(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    write_bytes(path, filled(template, **values).encode(errors="backslashreplace"))


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def picture(pixels: np.ndarray, side: int, kind: str = "jpeg") -> str:
    """Return uint8 pixels (H, W, C) as an embedded image no larger than `side`."""
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    image.thumbnail((side, side))
    kind, buffer = "png" if max(image.size) <= 64 else kind, io.BytesIO()
    image.save(buffer, kind, quality=85)
    return data_uri(buffer.getvalue(), f"image/{kind}")


# Items of any kind, ready for a template.

PROSE_CHARACTERS = 40
"""A column with a longer cell is set as a paragraph, in every item."""
PICTURE_SIDE, THUMBNAIL_SIDE, LANE_WIDTH = 480, 112, 840
BRIEF_CELLS, BRIEF_CHARACTERS, BRIEF_LANES, BRIEF_SECONDS = 200, 600, 3, 10


def _cut(text: str) -> str:
    return text if len(text) <= BRIEF_CHARACTERS else f"{text[:BRIEF_CHARACTERS]}…"


def _brief(shown: Shown) -> Shown:
    """Cut an item down to the size of an example."""
    if shown.cells:
        cells = [(name, _cut(cell)) for name, cell in shown.cells[:BRIEF_CELLS]]
        shown = replace(shown, cells=cells)
    if shown.lanes and len(shown.lanes) > BRIEF_LANES:
        note = f"The first {BRIEF_LANES} of {len(shown.lanes):,} channels."
        shown = replace(shown, lanes=shown.lanes[:BRIEF_LANES], text=note)
    if shown.audio:
        buffer = io.BytesIO()
        with wave.open(io.BytesIO(shown.audio)) as whole, wave.open(buffer, "wb") as part:
            part.setparams(whole.getparams())
            part.writeframes(whole.readframes(BRIEF_SECONDS * whole.getframerate()))
        if len(buffer.getvalue()) < len(shown.audio):
            shown = replace(shown, audio=buffer.getvalue(), text=f"The first {BRIEF_SECONDS} s.")
    return replace(shown, text=shown.text and _cut(shown.text))


def _card(shown: Shown, side: int) -> dict[str, Any]:
    lanes = shown.lanes or []
    parts = {
        "picture": None if shown.picture is None else picture(shown.picture, side),
        "lanes": [(caption, picture(pixels, LANE_WIDTH, "png")) for caption, pixels in lanes],
        "audio": shown.audio and data_uri(shown.audio, "audio/wav"),
        "text": shown.text,
        "cells": shown.cells,
    }
    return {name: part for name, part in parts.items() if part}


def row_card(row: np.ndarray, layout: InputFormat) -> dict[str, Any]:
    """Return a brief card of an item as a model takes it."""
    return _card(_brief(modality_of(layout.kind).show_row(row, layout)), THUMBNAIL_SIDE)


def cards(items: Items, positions: Iterable[int], brief: bool = False) -> list[dict[str, Any]]:
    """Return each item's "picture", "lanes", "audio", "text", "prose" and "cells", if any.

    A labeller must see all that the model sees. A `brief` card is an example, and kept small.
    """
    reader, made = reader_of(items.kind), []
    for position in positions:
        shown = reader.show(items, position)
        made.append(_card(_brief(shown), THUMBNAIL_SIDE) if brief else _card(shown, PICTURE_SIDE))
    rows = [card for card in made if "cells" in card]
    prose = {name for row in rows for name, cell in row["cells"] if len(cell) > PROSE_CHARACTERS}
    for row in rows if prose else ():
        row["prose"] = [cell for cell in row["cells"] if cell[0] in prose]
        row["cells"] = [cell for cell in row["cells"] if cell[0] not in prose]
    return made
