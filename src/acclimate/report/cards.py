"""Items of any kind, ready for a template."""

import io
import wave
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from acclimate.data.items import Items
from acclimate.modalities.base import Shown
from acclimate.modalities.registry import modality_of
from acclimate.models.formats import InputFormat
from acclimate.report.html import data_uri, picture

PROSE_CHARACTERS = 40
"""A column with a longer cell is set as a paragraph, in every item."""
PICTURE_SIDE, THUMBNAIL_SIDE, LANE_WIDTH = 480, 112, 840
BRIEF_CELLS, BRIEF_CHARACTERS, BRIEF_LANES, BRIEF_SECONDS = 200, 600, 3, 10


def _cut(text: str) -> str:
    return text if len(text) <= BRIEF_CHARACTERS else f"{text[:BRIEF_CHARACTERS]}…"


def _beginning(audio: bytes) -> bytes:
    buffer = io.BytesIO()
    with wave.open(io.BytesIO(audio)) as whole, wave.open(buffer, "wb") as part:
        part.setparams(whole.getparams())
        part.writeframes(whole.readframes(BRIEF_SECONDS * whole.getframerate()))
    return buffer.getvalue()


def _brief(shown: Shown) -> Shown:
    if shown.cells:
        cells = [(name, _cut(cell)) for name, cell in shown.cells[:BRIEF_CELLS]]
        shown = replace(shown, cells=cells)
    if shown.lanes and len(shown.lanes) > BRIEF_LANES:
        note = f"The first {BRIEF_LANES} of {len(shown.lanes):,} channels."
        shown = replace(shown, lanes=shown.lanes[:BRIEF_LANES], text=note)
    if shown.audio and len(part := _beginning(shown.audio)) < len(shown.audio):
        shown = replace(shown, audio=part, text=f"The first {BRIEF_SECONDS} s.")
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
    """A brief card of an item as a model takes it."""
    return _card(_brief(modality_of(layout.kind).show_row(row, layout)), THUMBNAIL_SIDE)


def cards(items: Items, positions: Iterable[int], brief: bool = False) -> list[dict[str, Any]]:
    """For each item, those of "picture", "lanes", "audio", "text", "prose" and "cells" it has.

    A labeller must see all that the model sees. A `brief` card is an example, and kept small.
    """
    modality, made = modality_of(items.kind), []
    for position in positions:
        shown = modality.show(items, position)
        made.append(_card(_brief(shown), THUMBNAIL_SIDE) if brief else _card(shown, PICTURE_SIDE))
    rows = [card for card in made if "cells" in card]
    prose = {name for row in rows for name, cell in row["cells"] if len(cell) > PROSE_CHARACTERS}
    for row in rows if prose else ():
        row["prose"] = [cell for cell in row["cells"] if cell[0] in prose]
        row["cells"] = [cell for cell in row["cells"] if cell[0] not in prose]
    return made
