"""Filling a template. Everything is escaped, and every picture is embedded."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from acclimate.runs.files import write_bytes
from acclimate.runtime.progress import warn
from acclimate.runtime.wording import amount, counted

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
    """For work on a part of the report. A fault costs that part, and never the run."""
    try:
        yield
    except TOLERATED as error:
        warn(f"The report's {part} could not be made. {type(error).__name__}: {error}")


def section_templates() -> dict[str, str]:
    """By the section's name, in the page's order."""
    paths = _TEMPLATES.list_templates(filter_func=lambda path: path.startswith("sections/"))
    return {Path(path).stem.partition("-")[2]: path for path in paths}


def filled(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def write_page(path: Path, template: str, **values: Any) -> None:
    write_bytes(path, filled(template, **values).encode(errors="backslashreplace"))


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def picture(pixels: np.ndarray, side: int, kind: str = "jpeg") -> str:
    """uint8 (H, W, C) as an embedded image no larger than `side`."""
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    image.thumbnail((side, side))
    kind, buffer = "png" if max(image.size) <= 64 else kind, io.BytesIO()
    image.save(buffer, kind, quality=85)
    return data_uri(buffer.getvalue(), f"image/{kind}")
