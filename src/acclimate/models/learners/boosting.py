"""LightGBM on a table's native categories and missing values."""

from typing import Any

import numpy as np

from acclimate.compute import release_memory
from acclimate.models.heads import NativeRows, Trees
from acclimate.models.learners.base import CrossFit, FeatureSet, Folds, calibrated
from acclimate.models.tasks.regression import Regression

FEWEST_ROWS = 40
WIDEST, MOST_CLASSES = 400, 30
"""Wider tables are spectra, counts or embeddings, where trees are slow and seldom ahead."""
MOST_ROUNDS, MOST_TREES = 300, 900
FEATURES_TRIED = 40
MANY_ROWS = 100_000
"""From this many rows on, leaves have little noise, so a higher learning rate does as well."""
EARLY_STOPPING = {"early_stopping_round": 10, "early_stopping_min_delta": 1e-3}


def _objective(data: FeatureSet) -> dict[str, Any]:
    if data.classes > 2:  # Each class needs trees of its own, so there is time for fewer rounds.
        return {"objective": "multiclass", "num_class": data.classes, "learning_rate": 0.15}
    if data.task.metric == "mae":  # Beyond half a deviation of the label, an error counts by size.
        return {"objective": "huber", "alpha": 0.5, "metric": "l1", "learning_rate": 0.15}
    return {"objective": "binary" if data.task.classes else "l2", "learning_rate": 0.1}


def _settings(data: FeatureSet, rows: np.ndarray, is_randomised: bool) -> dict[str, Any]:
    return {
        **_objective(data),
        **({"learning_rate": 0.2} if len(rows) >= MANY_ROWS else {}),
        "num_leaves": 15 if len(rows) < 10_000 else 31,
        "min_data_in_leaf": int(np.clip(len(rows) // (5 * data.classes), 2, 20)),
        "min_data_per_group": int(np.clip(len(rows) // 50, 5, 100)),
        "min_data_in_bin": 1,
        "lambda_l2": 1,
        # Trees that cannot all rely on the same few columns survive a shift in one of them.
        "feature_fraction_bynode": 1 if rows.shape[1] < 3 else 0.7,
        "feature_fraction": min(1, FEATURES_TRIED / rows.shape[1]),
        "max_bin": 63 if len(rows) < 10_000 else 255,
        "extra_trees": is_randomised,
        "seed": data.seed % 2**31,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 0 if rows.size > 1e6 else 1,
        "verbosity": -1,
    }


def suits_trees(data: FeatureSet) -> bool:
    is_narrow = data.measured.sum() <= WIDEST and data.classes <= MOST_CLASSES
    return bool(data.columns is not None and len(data.labels) >= FEWEST_ROWS and is_narrow)


def fit_trees(data: FeatureSet, folds: Folds, is_randomised: bool = False) -> CrossFit:
    """Fit boosted trees, with early stopping on the first fold, or on all folds if they are groups.

    With `is_randomised` the splits are random, as in extra trees. That gives smooth boundaries,
    which suffer less when a site's features are offset.
    """
    import lightgbm  # Only tables load it.

    assert data.columns
    numbers, pairs = np.flatnonzero(data.measured), (data.columns.categories, data.columns.gaps)
    layout = numbers, *(np.array(some, np.int64).reshape(-1, 2) for some in pairs)
    task, trees_a_round = data.task, 1 if data.classes == 2 else data.classes
    most = min(MOST_ROUNDS, MOST_TREES // trees_a_round)

    def prepared(part: FeatureSet, like: Any = None) -> tuple[dict[str, Any], Any]:
        release_memory()
        rows = NativeRows(*layout)(part.source)
        targets = task.targets(part.labels) if isinstance(task, Regression) else part.labels
        coded = list(range(len(numbers), rows.shape[1]))
        table = lightgbm.Dataset(rows, targets, like, part.weights, categorical_feature=coded)
        return _settings(part, rows, is_randomised), table

    def head_of(booster: Any) -> Trees:
        return Trees(booster.model_to_string(), data.classes, *layout)

    if data.groups is None:
        settings, table = prepared(data.without(folds[0]))
        check = prepared(data.with_source(folds[0]), like=table)[1]
        first = lightgbm.train(settings | EARLY_STOPPING, table, most, [check])
        heads, rounds = [head_of(first)], max(1, first.num_trees() // trees_a_round)
        for held in folds[1:]:
            heads.append(head_of(lightgbm.train(*prepared(data.without(held)), rounds)))
    else:
        settings, table = prepared(data)
        splits = [(data.splitter.rest(data.groups, held), held) for held in folds]
        settings |= EARLY_STOPPING
        found: Any = lightgbm.cv(settings, table, most, splits, return_cvbooster=True)
        heads = list(map(head_of, found["cvbooster"].boosters))
        rounds = max(1, found["cvbooster"].best_iteration)
    # A large source holds out so few items that fitting again on all of them would add nothing.
    is_enough = data.groups is None and len(folds[0]) < len(data.labels) / 10
    head = heads[0] if is_enough else head_of(lightgbm.train(*prepared(data), round(1.1 * rounds)))
    kind = "boosted trees" + " with random splits" * is_randomised
    return calibrated(CrossFit.of(kind, data, head, folds, heads))
