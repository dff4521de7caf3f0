"""Filling a template. Everything is escaped, and every picture is embedded."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from acclimate.runs.files import write_bytes

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("acclimate.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["percent"] = lambda share, digits=0: f"{share:.{digits}%}"


def write_page(path: Path, template: str, **values: Any) -> None:
    page = _TEMPLATES.get_template(template).render(values)
    write_bytes(path, page.encode(errors="backslashreplace"))


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def picture(pixels: np.ndarray, side: int) -> str:
    """uint8 (H, W, C) as an embedded image no larger than `side`."""
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    image.thumbnail((side, side))
    kind, buffer = "png" if max(image.size) <= 64 else "jpeg", io.BytesIO()
    image.save(buffer, kind, quality=85)
    return data_uri(buffer.getvalue(), f"image/{kind}")
