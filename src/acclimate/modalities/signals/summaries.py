"""What `check` compares, and how a warning names the items that it is about."""

from collections.abc import Mapping

import numpy as np

from acclimate.data.items import Items
from acclimate.runtime.progress import warn

NAMED = 10


def sketch_of(signal: np.ndarray, bands: int) -> np.ndarray:
    """Each channel's mean and log power in `bands` equal bands, from (C, T) with no gaps."""
    centre = signal.mean(1, keepdims=True, dtype=np.float64)
    power = np.abs(np.fft.rfft(signal - centre, max(signal.shape[1], 2 * bands))) ** 2
    means = np.stack([band.mean(1) for band in np.array_split(power, bands, 1)], 1)
    return np.hstack([centre, np.log(means / signal.shape[1] + 1e-12)]).ravel().astype(np.float32)


def warn_about(items: Items, details: Mapping[int, str], problem: str, outcome: str) -> None:
    """`problem` completes "3 of 600 ..."."""
    if details:
        named = "; ".join(f"{items.ids[at]} ({why})" for at, why in list(details.items())[:NAMED])
        more = f" and {len(details) - NAMED:,} more" if len(details) > NAMED else ""
        warn(f"{len(details):,} of {len(items):,} {problem}: {named}{more}. {outcome}")
