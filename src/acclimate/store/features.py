"""RUN/features.safetensors: a sample of both domains as features, and a run loaded with them.

With these, `update`, `monitor` and `audit --teach` need neither the source nor an encoder pass.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from acclimate.data.domains import Labelled
from acclimate.data.items import Items, Pool, Prepared
from acclimate.files import load_arrays, save_arrays
from acclimate.modalities.reading import modality_of
from acclimate.models.feature_space import SMALL_SAMPLE, sample
from acclimate.models.learners.base import HeldOut
from acclimate.models.model import Model
from acclimate.models.tasks.base import Task
from acclimate.store.model_files import load_model
from acclimate.store.run import Run
from acclimate.store.summary import Summary

FILE = "features.safetensors"
MOST_VALUES = 20_000_000
"""The most feature values that are kept for each domain and encoder, which is 80 MB."""
MOST_SOURCE = 10_000
MOST_ROWS, FEWEST = 2000, 200

Features = Mapping[str, np.ndarray]
"""(N, D) for each of the run's saved models. Models with one encoder share one array."""


@dataclass(frozen=True)
class Sample:
    """Some items of one domain."""

    features: Features
    rows: np.ndarray
    """A few of the items as the model takes them, if their parts have names; else empty."""

    @property
    def owners(self) -> dict[str, str]:
        """For each model, the first that has its encoder."""
        held = self.features
        return {name: next(other for other in held if held[other] is held[name]) for name in held}

    def extended(self, more: Features) -> "Sample":
        joined = {name: np.concatenate([self.features[name], more[name]]) for name in self.features}
        return Sample({name: joined[owner] for name, owner in self.owners.items()}, self.rows)


@dataclass(frozen=True)
class StoredFeatures:
    source: Sample
    labels: np.ndarray
    sample_domain: np.ndarray
    held_out: HeldOut
    target: Sample
    positions: np.ndarray
    """The rows of predictions.csv that are in the target's sample. Usually all of them are."""

    @classmethod
    def of(cls, run: Run) -> Self | None:
        """Return None if the run lacks the file, which users may delete before they share it."""
        return cls.of_arrays(*load_arrays(run / FILE)) if (run / FILE).exists() else None

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any]) -> Self:
        def side(name: str) -> Sample:
            features = {k: arrays[f"{name}.{owner}"] for k, owner in notes["owners"].items()}
            return Sample(features, arrays[f"{name}.rows"])

        held_out = HeldOut(arrays["held_out"], arrays["held_out_labels"])
        source = side("source"), arrays["labels"], arrays["origins"]
        return cls(*source, held_out, side("target"), arrays["positions"])

    def save(self, run: Run) -> None:
        arrays = {"labels": self.labels, "origins": self.sample_domain, "positions": self.positions}
        arrays |= {"held_out": self.held_out.probabilities, "held_out_labels": self.held_out.labels}
        owners = self.source.owners
        for side, items in (("source", self.source), ("target", self.target)):
            arrays[f"{side}.rows"] = items.rows
            arrays |= {f"{side}.{name}": items.features[name] for name in owners.values()}
        save_arrays(run / FILE, arrays, {"owners": owners})

    def for_models(self, pick: Callable[[Features], Features]) -> Self:
        """Return the same items with other models' features, which `pick` makes from these."""
        source, target = (Sample(pick(s.features), s.rows) for s in (self.source, self.target))
        return replace(self, source=source, target=target)


def prepare_for(model: Model, items: Items) -> Prepared:
    """Turn items into the rows that the model's encoder takes."""
    return modality_of(model.layout.kind).prepare(items, model.layout)


def _room(models: Mapping[str, Model]) -> int:
    """Return how many items of a domain there is room to keep."""
    return max(FEWEST, MOST_VALUES // max(model.encoder.width for model in models.values()))


def sample_of(models: Mapping[str, Model], pool: Pool, title: str) -> Sample:
    """Embed the items once for each encoder. Every rank must call this."""
    features: dict[str, np.ndarray] = {}
    for name, model in models.items():
        twins = [other for other in features if models[other].encoder.same_as(model.encoder)]
        features[name] = features[twins[0]] if twins else model.encoder.embed(pool, title)
    if not (layout := model.layout).groups:
        return Sample(features, np.zeros((0, 1), np.float32))
    most = np.clip(MOST_VALUES // 10 // layout.shape[0], FEWEST, MOST_ROWS)
    return Sample(features, pool.take(np.sort(sample(np.arange(len(pool)), most))))


def sample_source(
    models: Mapping[str, Model], source: Labelled
) -> tuple[Sample, np.ndarray, np.ndarray]:
    """Return as much of the source as a run keeps, as three fields of `StoredFeatures`."""
    # A trained encoder has no cached features, so each item costs a pass through it.
    is_cheap = all(model.encoder.is_cheap for model in models.values())
    most = min(_room(models), MOST_SOURCE if is_cheap else SMALL_SAMPLE)
    kept = source.unweighted().sampled(most, 0)
    return sample_of(models, kept.pool, "Embedding the source"), kept.labels, kept.sample_domain


def sample_target(models: Mapping[str, Model], target: Pool) -> tuple[Sample, np.ndarray]:
    """Return as much of the target as a run keeps, as the last two fields of `StoredFeatures`."""
    positions = np.sort(sample(np.arange(len(target)), _room(models)))
    return sample_of(models, target.select(positions), "Embedding the target"), positions


@dataclass(frozen=True)
class LoadedRun:
    """A run in memory: what `monitor` reads, `update` changes, and the writer writes."""

    models: dict[str, Model]
    """By the name of their folder."""
    stored: StoredFeatures
    summary: Summary
    recipe: dict[str, Any]
    """As run.json has it."""

    @property
    def delivered(self) -> str:
        return self.summary.delivered_name

    @property
    def model(self) -> Model:
        return self.models[self.delivered]

    @property
    def task(self) -> Task:
        """The task of the stored labels, which may have classes that the model lacks."""
        return self.model.task.extended(np.array(self.summary.classes, object))

    def with_summary(self, **fields: Any) -> Self:
        return replace(self, summary=self.summary.changed(**fields))

    def with_stored(self, **fields: Any) -> Self:
        return replace(self, stored=replace(self.stored, **fields))

    def predict(self, count: int, target: Callable[[], Pool]) -> dict[str, np.ndarray]:
        """Return each model's predictions for the `count` items of the run's target.

        `target` is called only if they are not all stored. Each encoder then makes one pass.
        """
        models, stored = self.models, self.stored.target
        if len(self.stored.positions) == count:
            return {name: one.on_features(stored.features[name]) for name, one in models.items()}
        found: dict[str, np.ndarray] = {}
        for owner in dict.fromkeys(stored.owners[name] for name in models):
            sharing = {name: models[name] for name in models if stored.owners[name] == owner}
            finish = partial(_side_by_side, list(sharing.values()))
            joined = models[owner].encoder.embed(target(), "Predicting the target", finish)
            ends = np.cumsum([one.task.outputs for one in sharing.values()])
            found |= zip(sharing, np.split(joined, ends[:-1], 1), strict=True)
        return found


def _side_by_side(models: list[Model], features: np.ndarray) -> np.ndarray:
    """Return the predictions of models that share an encoder, as the columns of one array."""
    return np.hstack([one.task.link(one.head.scores(features)) for one in models])


def load_models(run: Run, summary: Summary) -> dict[str, Model]:
    return {name: load_model(run / "models" / name) for name in summary.models.values()}
