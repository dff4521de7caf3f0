"""Each channel of a series as a small picture. Pillow draws them, as a page may hold thousands."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from acclimate.modalities.base import Shown

WIDTH, HEIGHT, MARGIN = 840, 96, 4


def _lane(name: str, channel: np.ndarray) -> tuple[str, np.ndarray]:
    """Return a caption and uint8 (H, W, 1) pixels. Gaps are left open."""
    image, seen = Image.new("L", (WIDTH, HEIGHT), "white"), np.flatnonzero(np.isfinite(channel))
    if not len(seen):
        return f"{name}: no values", np.asarray(image)[..., None]
    pen, low, high = ImageDraw.Draw(image), channel[seen].min(), channel[seen].max()
    across = np.linspace(MARGIN, WIDTH - MARGIN, len(channel))
    down = HEIGHT - MARGIN - (channel - low) / (high - low or 1) * (HEIGHT - 2 * MARGIN)
    for run in np.split(seen, np.flatnonzero(np.diff(seen) > 1) + 1):
        points = np.column_stack([across[run], down[run]])
        if len(points) == 1:
            pen.circle(tuple(points[0]), 2, "#333")
        else:
            pen.line(points.ravel().tolist(), "#333", 2 if len(across) < WIDTH else 1)
    return f"{name}: {low:.4g} to {high:.4g}", np.asarray(image)[..., None]


def drawn(series: np.ndarray, names: Sequence[str]) -> Shown:
    channels = series.astype(float)
    return Shown(lanes=list(map(_lane, channel_names(names, len(channels)), channels)))


def channel_names(names: Sequence[str], count: int) -> Sequence[str]:
    return names or [f"channel {place}" for place in range(count)]
