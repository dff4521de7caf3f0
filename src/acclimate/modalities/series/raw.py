"""A set of series as columns, so that its channels can be compared as a table's columns are."""

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.geometry.changes import SPREAD
from acclimate.modalities.series.formats import SeriesFormat
from acclimate.modalities.series.reading import aligned
from acclimate.runtime.progress import warning_only_if


def _reading_and_spread(series: np.ndarray) -> np.ndarray:
    """(C, T) to (C, 2), with NaN for an empty channel."""
    seen = np.isfinite(series)
    counts = seen.sum(1)
    middle = (seen.cumsum(1) > counts[:, None] // 2).argmax(1)
    readings = series[np.arange(len(series)), middle]
    # Measured from one of its own values, a flat channel's spread is exactly 0.
    offsets = np.where(seen, series - np.nan_to_num(readings, posinf=0, neginf=0)[:, None], 0)
    spreads = np.ma.masked_array(offsets, ~seen, np.float64).std(1).filled(np.nan)
    return np.column_stack([np.where(counts, readings, np.nan), spreads])


def raw_columns(items: Items, layout: SeriesFormat, positions: np.ndarray) -> dict[str, pd.Series]:
    """One reading from the middle of each series: more would not be independent."""
    with warning_only_if(lambda _: False):  # Loading the items says it all.
        series_at = aligned(items, layout)
    values = np.full((len(positions), layout.channels, 2), np.nan, np.float32)
    for row, position in zip(values, positions, strict=True):
        if (series := series_at(position)).size:
            row[:] = _reading_and_spread(series)
    names = layout.names or [f"channel {place}" for place in range(layout.channels)]
    return {
        f"{name}{suffix}": pd.Series(values[:, place, part])
        for place, name in enumerate(names)
        for part, suffix in enumerate(("", SPREAD))
    }
