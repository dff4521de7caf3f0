"""RUN/features.safetensors: what `update`, `monitor` and `audit --teach` need of the run's data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from acclimate.data.domains import Labelled
from acclimate.data.items import Pool
from acclimate.files import load_arrays, save_arrays
from acclimate.models.model import Model
from acclimate.models.tasks.base import Task
from acclimate.models.view_embedding import Families
from acclimate.selection.verdict import HeldOut
from acclimate.store.model_files import load_model
from acclimate.store.run import Run
from acclimate.store.summary import Summary
from acclimate.training.stage import source_sample

# RUN/features.safetensors: what `update`, `monitor` and `audit --teach` need of the run's data.

FILE = "features.safetensors"
MOST_VALUES = 20_000_000
"""Of each domain and encoder: 80 MB."""
MOST_SOURCE, MOST_SOURCE_IF_TRAINED = 10_000, 1000
"""A trained encoder has no cached features, so each item costs a pass through it."""
MOST_ROWS, FEWEST = 2000, 200

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    """Some items of one domain."""

    features: Mapping[str, np.ndarray]
    """(N, D) for each of the run's saved models. Models with one encoder share one array."""
    rows: np.ndarray
    """A few of the items as the model takes them, if their parts have names; else empty."""

    @property
    def owners(self) -> dict[str, str]:
        """For each model, the first that has its encoder."""
        held = self.features
        return {name: next(other for other in held if held[other] is held[name]) for name in held}

    def extended(self, more: Mapping[str, np.ndarray]) -> "Sample":
        owners = self.owners
        joined = {name: np.concatenate([self.features[name], more[name]]) for name in owners}
        return Sample({name: joined[owner] for name, owner in owners.items()}, self.rows)


@dataclass(frozen=True)
class Stored:
    source: Sample
    labels: np.ndarray
    sample_domain: np.ndarray
    held_out: HeldOut
    target: Sample
    positions: np.ndarray
    """Of the target's sample, among the rows of predictions.csv. Usually it is all of them."""

    def save(self, run: Run) -> None:
        arrays = {"labels": self.labels, "origins": self.sample_domain, "positions": self.positions}
        arrays |= {"held_out": self.held_out.probabilities, "held_out_labels": self.held_out.labels}
        owners = self.source.owners
        for side, sample in (("source", self.source), ("target", self.target)):
            arrays[f"{side}.rows"] = sample.rows
            arrays |= {f"{side}.{name}": sample.features[name] for name in owners.values()}
        save_arrays(run / FILE, arrays, {"owners": owners})

    @classmethod
    def of(cls, run: Run) -> "Stored | None":
        """None for a run saved before these were kept."""
        if not (run / FILE).exists():
            return None
        arrays, notes = load_arrays(run / FILE)
        source, target = (
            Sample(
                {name: arrays[f"{side}.{owner}"] for name, owner in notes["owners"].items()},
                arrays[f"{side}.rows"],
            )
            for side in ("source", "target")
        )
        held_out = HeldOut(arrays["held_out"], arrays["held_out_labels"])
        labels, sample_domain = arrays["labels"], arrays["origins"]
        return cls(source, labels, sample_domain, held_out, target, arrays["positions"])


def per_encoder(models: Mapping[str, Model], work: Callable[[Model], T]) -> dict[str, T]:
    """`work` for each model, done once for those that share an encoder."""
    done: dict[str, T] = {}
    for name, model in models.items():
        twin = next((other for other in done if models[other].encoder.same_as(model.encoder)), None)
        done[name] = work(model) if twin is None else done[twin]
    return done


def _room(models: Mapping[str, Model]) -> int:
    return max(FEWEST, MOST_VALUES // max(model.encoder.width for model in models.values()))


def _some(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def named_rows(model: Model, pool: Pool) -> np.ndarray:
    if not model.layout.groups:
        return np.zeros((0, 1), np.float32)
    most = np.clip(MOST_VALUES // 10 // model.layout.shape[0], FEWEST, MOST_ROWS)
    return pool.take(_some(len(pool), most))


def sample_of(models: Mapping[str, Model], pool: Pool, title: str) -> Sample:
    features = per_encoder(models, lambda model: model.encoder.embed(pool, title))
    return Sample(features, named_rows(next(iter(models.values())), pool))


def stored_source(models: Mapping[str, Model], source: Labelled) -> tuple[Sample, Labelled]:
    is_cheap = all(model.encoder.is_cheap for model in models.values())
    most = min(_room(models), MOST_SOURCE if is_cheap else MOST_SOURCE_IF_TRAINED)
    kept = source_sample(source.unweighted(), most, 0)
    return sample_of(models, kept.pool, "Embedding the source"), kept


def stored_target(models: Mapping[str, Model], target: Pool) -> tuple[Sample, np.ndarray]:
    positions = _some(len(target), _room(models))
    return sample_of(models, target.select(positions), "Embedding the target"), positions


def gather(
    models: Mapping[str, Model], source: Labelled, held_out: HeldOut, target: Pool
) -> Stored:
    """`target` is in the order of predictions.csv. Every rank must call this."""
    sample, kept = stored_source(models, source)
    return Stored(sample, kept.labels, kept.sample_domain, held_out, *stored_target(models, target))


def target_predictions(
    models: Mapping[str, Model], stored: Stored, target: Pool
) -> dict[str, np.ndarray]:
    """For all of `target`, without embedding it again if it is stored whole."""
    if len(stored.positions) == len(target):
        return {name: one.on_features(stored.target.features[name]) for name, one in models.items()}

    def together(first: Model) -> dict[str, np.ndarray]:
        """In one pass for the models that have its encoder."""
        own = {name: one for name, one in models.items() if one.encoder.same_as(first.encoder)}

        def finish(features: np.ndarray) -> np.ndarray:
            return np.hstack([one.task.link(one.head.scores(features)) for one in own.values()])

        joined = first.encoder.embed(target, "Predicting the target", finish)
        ends = np.cumsum([one.task.outputs for one in own.values()])
        return dict(zip(own, np.split(joined, ends[:-1], 1), strict=True))

    return {name: found[name] for name, found in per_encoder(models, together).items()}


# A finished run in memory, for `monitor` to look through and `update` to change.


@dataclass(frozen=True)
class LoadedRun:
    models: dict[str, Model]
    """By the name of their folder."""
    stored: Stored
    summary: Summary
    recipe: dict[str, Any]
    """As run.json has it."""
    views: Families | None = None
    """Of a target that it is about to be adapted to."""

    @property
    def delivered(self) -> str:
        return self.summary.delivered_name

    @property
    def model(self) -> Model:
        return self.models[self.delivered]

    @property
    def task(self) -> Task:
        """That of the stored labels, which may have classes that the model lacks."""
        return self.model.task.extended(np.array(self.summary.classes, object))


def load_models(run: Run, summary: Summary) -> dict[str, Model]:
    return {name: load_model(run / "models" / name) for name in summary.models.values()}
