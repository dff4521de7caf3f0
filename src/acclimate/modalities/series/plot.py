"""Each channel of a series as a small picture. Pillow draws them, as a page may hold thousands."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT, MARGIN = 840, 96, 4


def _lane(channel: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Gaps are left open."""
    image = Image.new("L", (WIDTH, HEIGHT), "white")
    if not len(seen):
        return np.asarray(image)[..., None]
    pen, low, reach = ImageDraw.Draw(image), channel[seen].min(), np.ptp(channel[seen])
    across = np.linspace(MARGIN, WIDTH - MARGIN, len(channel))
    down = HEIGHT - MARGIN - (channel - low) / (reach or 1) * (HEIGHT - 2 * MARGIN)
    for run in np.split(seen, np.flatnonzero(np.diff(seen) > 1) + 1):
        points = np.column_stack([across[run], down[run]])
        if len(points) == 1:
            pen.circle(tuple(points[0]), 2, "#333")
        else:
            pen.line(points.ravel().tolist(), "#333", 2 if len(across) < WIDTH else 1)
    return np.asarray(image)[..., None]


def lanes(series: np.ndarray, names: Sequence[str]) -> list[tuple[str, np.ndarray]]:
    """A caption and uint8 (H, W, 1) pixels for each channel of a (C, T) series."""
    drawn = []
    for place, channel in enumerate(series.astype(float)):
        seen = np.flatnonzero(np.isfinite(channel))
        name = names[place] if names else f"channel {place}"
        values = channel[seen]
        reach = f"{values.min():.4g} to {values.max():.4g}" if len(seen) else "no values"
        drawn.append((f"{name}: {reach}", _lane(channel, seen)))
    return drawn
