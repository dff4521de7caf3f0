"""A series as a small picture. Pillow draws it, as a page may hold hundreds."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, HEIGHT, MARGIN = 720, 480, 12
COLOURS = ("#1864ab", "#d9480f", "#2b8a3e", "#862e9c", "#c2255c", "#495057")
"""One for each channel shown."""
FONT_SIZE = 20


def plot(series: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """uint8 (H, W, 3), with a lane for each of the first channels. Gaps are left open."""
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)
    lane = HEIGHT / min(len(series), len(COLOURS))
    across = np.linspace(MARGIN, WIDTH - MARGIN, series.shape[1])
    for place, (colour, channel) in enumerate(zip(COLOURS, series.astype(float), strict=False)):
        seen = np.flatnonzero(np.isfinite(channel))
        name = names[place][:30] if names else f"channel {place}"
        low, high = (channel[seen].min(), channel[seen].max()) if len(seen) else (0, 0)
        caption = f"{name}: {low:.4g} to {high:.4g}" if len(seen) else f"{name}: no values"
        pen.text((MARGIN, place * lane + 2), caption, "#495057", font)
        top, bottom = place * lane + FONT_SIZE + 8, (place + 1) * lane - 6
        down = bottom - (channel - low) / (high - low or 1) * (bottom - top)
        for run in np.split(seen, np.flatnonzero(np.diff(seen) > 1) + 1):
            points = np.column_stack([across[run], down[run]])
            if len(points) == 1:
                pen.circle(tuple(points[0]), 2, colour)
            else:
                pen.line(points.ravel().tolist(), colour, 3 if len(across) < WIDTH else 1)
    return np.asarray(image)
