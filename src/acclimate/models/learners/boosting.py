"""LightGBM on a table's native categories and missing values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from acclimate.compute import release_memory
from acclimate.models.heads import Trees, native_rows
from acclimate.models.learners.base import CrossFit, FeatureSet, Learner

FEWEST_ROWS = 40
WIDEST, MOST_CLASSES = 400, 30
"""Wider tables are spectra, counts or embeddings, where trees are slow and seldom ahead."""
MOST_ROUNDS, PATIENCE = 300, 10
MOST_TREES = 900
FEATURES_TRIED = 40
MANY_ROWS = 100_000
"""Leaves this full have little noise to average out, so fewer and longer steps do as well."""
EARLY_STOPPING = {"early_stopping_round": PATIENCE, "early_stopping_min_delta": 1e-3}


def _settings(data: FeatureSet, rows: np.ndarray, is_randomised: bool) -> dict[str, Any]:
    return {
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
        "extra_trees": is_randomised,
        "seed": data.seed % 2**31,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 0 if rows.size > 1e6 else 1,
        "verbosity": -1,
    }


class Trainer:
    def __init__(self, data: FeatureSet, is_randomised: bool) -> None:
        import lightgbm  # Only tables load it.

        assert data.columns
        release_memory()
        pairs = data.columns.categories, data.columns.gaps
        numbers = np.flatnonzero(data.measured)
        self.layout = numbers, *(np.array(some, np.int64).reshape(-1, 2) for some in pairs)
        self.data, rows = data, native_rows(data.source, *self.layout)
        self.settings = _settings(data, rows, is_randomised)
        self.outputs = 1 if data.classes == 2 else data.classes
        self.most = min(MOST_ROUNDS, MOST_TREES // self.outputs)
        coded = list(range(len(numbers), rows.shape[1]))
        self.rows = lightgbm.Dataset(
            rows, data.task.targets(data.labels), weight=data.weights, categorical_feature=coded
        )

    def _head(self, booster: Any) -> Trees:
        return Trees(booster.model_to_string(), self.data.classes, *self.layout)

    def train(self, rounds: int) -> Trees:
        import lightgbm

        return self._head(lightgbm.train(self.settings, self.rows, rounds))

    def until_no_gain(self, held_out: FeatureSet) -> tuple[Trees, int]:
        """Until the loss on `held_out` stops falling. Gives the rounds too."""
        import lightgbm

        check = self.rows.create_valid(
            native_rows(held_out.source, *self.layout),
            self.data.task.targets(held_out.labels),
            held_out.weights,
        )
        booster = lightgbm.train(self.settings | EARLY_STOPPING, self.rows, self.most, [check])
        return self._head(booster), max(1, booster.num_trees() // self.outputs)

    def on_folds(self, folds: Sequence[np.ndarray]) -> tuple[list[Trees], int]:
        """All in step, until their mean loss stops falling."""
        import lightgbm

        assert self.data.groups is not None
        parts = [(self.data.splitter.rest(self.data.groups, held), held) for held in folds]
        found: Any = lightgbm.cv(
            self.settings | EARLY_STOPPING, self.rows, self.most, parts, return_cvbooster=True
        )["cvbooster"]
        return list(map(self._head, found.boosters)), max(1, found.best_iteration)


@dataclass(frozen=True)
class Boosting(Learner):
    """The first fold sets the number of rounds. Groups differ, so there all the folds do."""

    is_randomised: bool = False
    """Cuts at random, as in extra trees, give soft boundaries. A site's offset hurts those less."""

    def suits(self, data: FeatureSet) -> bool:
        return (
            data.columns is not None
            and len(data.labels) >= FEWEST_ROWS
            and data.measured.sum() <= WIDEST
            and data.classes <= MOST_CLASSES
        )

    def fit(self, data: FeatureSet, folds: Sequence[np.ndarray]) -> CrossFit:
        def on(part: FeatureSet) -> Trainer:
            return Trainer(part, self.is_randomised)

        if data.groups is None:
            first, rounds = on(data.without(folds[0])).until_no_gain(data.with_source(folds[0]))
            heads = [first, *(on(data.without(held)).train(rounds) for held in folds[1:])]
        else:
            heads, rounds = on(data).on_folds(folds)
        # With one fold, a large source has spared so few items that a second fit would add nothing.
        is_enough = data.groups is None and len(folds[0]) < len(data.labels) / 10
        head = heads[0] if is_enough else on(data).train(round(1.1 * rounds))
        kind = "boosted trees" + " with random cuts" * self.is_randomised
        return CrossFit.of(kind, data, head, folds, heads)
