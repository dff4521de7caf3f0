"""About how long a table takes, from its shape alone.

The constants were fitted to timings on made-up and real tables, and then raised by half, since the
machine was a fast one. `benchmarks/plan_times.py` checks them on other shapes.
"""

from acclimate.data.dataset import Dataset
from acclimate.learners.boosting import MOST_CLASSES, WIDEST

START_SECONDS = 2
SECONDS = {"cells": 6e-7, "trees": 9e-6, "adapters": 6e-3}
WITH_GROUPS = {"cells": 1, "trees": 6.6, "adapters": 1.4}
"""Held-out groups call for more folds and more kinds of model."""


def table_seconds(dataset: Dataset, columns: int) -> float:
    rows, classes = dataset.profile.source_count, dataset.profile.classes
    outputs = min(classes, 10) if classes > 2 else 1  # With more, trees get fewer rounds.
    has_trees = columns <= WIDEST and classes <= MOST_CLASSES
    work = {
        "cells": (rows + dataset.profile.target_count) / 2 * columns,
        "trees": has_trees * rows * outputs * columns**0.5,
        # The adapters are tried on a sample, and on its principal components.
        "adapters": bool(dataset.target) * (min(rows, 5000) * min(columns, 200) * outputs) ** 0.5,
    }
    return START_SECONDS + sum(
        amount * SECONDS[part] * (WITH_GROUPS[part] if dataset.grouping else 1)
        for part, amount in work.items()
    )
