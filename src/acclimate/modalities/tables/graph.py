"""Kept until text has switched to `Export.table`."""

import numpy as np


def raw_columns(argument: str, layout: object, rows: np.ndarray) -> tuple[None, np.ndarray]:
    return None, rows.copy()
