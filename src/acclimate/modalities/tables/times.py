"""The column that puts a table's rows in order."""

import numpy as np
import pandas as pd

from acclimate.data.numbers import read_numbers
from acclimate.modalities.tables.dates import read_days


def read_times(cells: pd.Series, mark: str = "") -> np.ndarray:
    """Numbers as they are; dates and times of day in seconds. NaN for anything else."""
    if cells.dtype.kind == "m":
        return np.asarray(cells.dt.total_seconds())
    if cells.dtype.kind != "M":
        if not read_numbers(cells.head(100), mark).is_word.all():
            return read_numbers(cells, mark).values
        cells = cells.astype("string").str.replace(r"^(\d\d?:\d\d)", r"1970-01-01 \1", regex=True)
    moments = pd.to_datetime(cells, errors="coerce", utc=True, format="ISO8601")
    if moments.isna().all():
        return 86400 * read_days(cells).values
    return np.asarray((moments - moments.min()).dt.total_seconds())
