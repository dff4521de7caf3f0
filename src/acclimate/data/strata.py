"""The parts of the source that samples and folds keep in proportion."""

import numpy as np

BANDS = 5


def as_strata(labels: np.ndarray) -> np.ndarray:
    """Whole numbers from 0. Classes are their own strata, and numbers are cut at quantiles."""
    if labels.dtype.kind != "f" or not len(labels):
        return labels.astype(np.int64, copy=False)
    edges = np.quantile(labels, np.arange(1, BANDS) / BANDS)
    return np.unique(np.searchsorted(edges, labels), return_inverse=True)[1]
