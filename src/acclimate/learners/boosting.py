"""LightGBM on a table's native categories and missing values."""

from collections.abc import Sequence

import numpy as np

from acclimate.heads.trees import Trees, native_rows
from acclimate.learners.base import CrossFit, Learner
from acclimate.learners.feature_set import FeatureSet
from acclimate.runtime.process import release_memory

FEWEST_ROWS = 40
WIDEST, MOST_CLASSES = 400, 30
"""Wider tables are spectra, counts or embeddings, where trees are slow and seldom ahead."""
MOST_ROUNDS, PATIENCE = 300, 10
MOST_TREES = 900
FEATURES_TRIED = 40
MANY_ROWS = 100_000
"""Leaves this full have little noise to average out, so fewer and longer steps do as well."""


def boost(
    data: FeatureSet, rounds: int | None = None, held_out: FeatureSet | None = None
) -> tuple[Trees, int]:
    """Train for `rounds`, or until the loss on `held_out` stops falling. Gives the rounds too."""
    import lightgbm  # Only tables load it.

    assert data.columns
    release_memory()
    numbers = np.flatnonzero(data.measured)
    categories, gaps = (
        np.array(pairs, np.int64).reshape(-1, 2)
        for pairs in (data.columns.categories, data.columns.gaps)
    )
    rows = native_rows(data.source, numbers, categories, gaps)
    outputs = 1 if data.classes == 2 else data.classes
    settings = {
        "learning_rate": 0.1,
        **data.task.boosting,
        **({"learning_rate": 0.2} if len(rows) >= MANY_ROWS else {}),
        "num_leaves": 15 if len(rows) < 10_000 else 31,
        "min_data_in_leaf": int(np.clip(len(rows) // (5 * data.classes), 2, 20)),
        "min_data_per_group": int(np.clip(len(rows) // 50, 5, 100)),
        "min_data_in_bin": 1,
        "lambda_l2": 1,
        # Trees that cannot all lean on the same few columns survive a shift in one of them.
        "feature_fraction_bynode": 1 if rows.shape[1] < 3 else 0.7,
        "feature_fraction": min(1, FEATURES_TRIED / rows.shape[1]),
        "max_bin": 63 if len(rows) < 10_000 else 255,
        "seed": data.seed % 2**31,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 0 if rows.size > 1e6 else 1,
        "verbosity": -1,
    }
    coded = list(range(len(numbers), rows.shape[1]))
    targets, checks = data.task.targets(data.labels), []
    training = lightgbm.Dataset(rows, targets, categorical_feature=coded)
    if held_out:
        settings |= {"early_stopping_round": PATIENCE, "early_stopping_min_delta": 1e-3}
        checked = native_rows(held_out.source, numbers, categories, gaps)
        checks = [training.create_valid(checked, data.task.targets(held_out.labels))]
    most = min(MOST_ROUNDS, MOST_TREES // outputs)
    booster = lightgbm.train(settings, training, rounds or most, valid_sets=checks)
    head = Trees(booster.model_to_string(), data.classes, numbers, categories, gaps)
    return head, max(1, booster.num_trees() // outputs)


class Boosting(Learner):
    """The first fold sets the number of rounds."""

    def suits(self, data: FeatureSet) -> bool:
        return (
            data.columns is not None
            and len(data.labels) >= FEWEST_ROWS
            and data.measured.sum() <= WIDEST
            and data.classes <= MOST_CLASSES
        )

    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        first, rounds = boost(data.without(folds[0]), held_out=data.with_source(folds[0]))
        rest = [boost(data.without(held), rounds)[0] for held in folds[1:]]
        # With one fold, a large source has spared so few items that a second fit would add nothing.
        is_enough = data.groups is None and len(folds[0]) < len(data.labels) / 10
        head = first if is_enough else boost(data, round(1.1 * rounds))[0]
        return CrossFit.of("boosted trees", data, head, folds, [first, *rest])
