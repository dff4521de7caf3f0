"""RUN/features.safetensors: what `update`, `monitor` and `audit --teach` need of the run's data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from acclimate.data.domains import Labelled
from acclimate.data.pool import Pool
from acclimate.deep.inference import embedder as inference
from acclimate.deep.network import Network
from acclimate.runs.run import Run
from acclimate.runs.tensor_files import load_tensors, save_tensors
from acclimate.selection.outputs import HeldOut
from acclimate.stages.state import source_sample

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
        tensors = {
            name: torch.from_numpy(np.require(one, None, ["C", "W"]))
            for name, one in arrays.items()
        }
        save_tensors(run / FILE, tensors, {"owners": owners})

    @classmethod
    def of(cls, run: Run) -> "Stored | None":
        """None for a run saved before these were kept."""
        if not (run / FILE).exists():
            return None
        tensors, notes = load_tensors(run / FILE, "Restore it from a copy of the run.")
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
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


def _same_encoder(first: Network, second: Network) -> bool:
    ours, theirs = (
        [tensor for name, tensor in model.state_dict().items() if not name.startswith("head.")]
        for model in (first, second)
    )
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def per_encoder(models: Mapping[str, Network], work: Callable[[Network], T]) -> dict[str, T]:
    """`work` for each model, done once for those that share an encoder."""
    done: dict[str, T] = {}
    for name, model in models.items():
        twin = next((other for other in done if _same_encoder(models[other], model)), None)
        done[name] = work(model) if twin is None else done[twin]
    return done


def _room(models: Mapping[str, Network]) -> int:
    return max(FEWEST, MOST_VALUES // max(model.width for model in models.values()))


def _some(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def named_rows(model: Network, pool: Pool) -> np.ndarray:
    if not model.layout.groups:
        return np.zeros((0, 1), np.float32)
    most = np.clip(MOST_VALUES // 10 // model.layout.shape[0], FEWEST, MOST_ROWS)
    return pool.take(_some(len(pool), most))


def sample_of(models: Mapping[str, Network], pool: Pool, title: str) -> Sample:
    features = per_encoder(models, lambda model: inference.embed(model, pool, title))
    return Sample(features, named_rows(next(iter(models.values())), pool))


def stored_source(models: Mapping[str, Network], source: Labelled) -> tuple[Sample, Labelled]:
    is_cheap = all(
        model.encoder_is_pretrained or not list(model.encoder.parameters())
        for model in models.values()
    )
    most = min(_room(models), MOST_SOURCE if is_cheap else MOST_SOURCE_IF_TRAINED)
    kept = source_sample(source, most, 0)
    return sample_of(models, kept.pool, "Embedding the source"), kept


def stored_target(models: Mapping[str, Network], target: Pool) -> tuple[Sample, np.ndarray]:
    positions = _some(len(target), _room(models))
    return sample_of(models, target.select(positions), "Embedding the target"), positions


def gather(
    models: Mapping[str, Network], source: Labelled, held_out: HeldOut, target: Pool
) -> Stored:
    """`target` is in the order of predictions.csv. Every rank must call this."""
    sample, kept = stored_source(models, source)
    return Stored(sample, kept.labels, kept.sample_domain, held_out, *stored_target(models, target))


def target_probabilities(
    models: Mapping[str, Network], stored: Stored, target: Pool
) -> dict[str, np.ndarray]:
    """For all of `target`, without embedding it again if it is stored whole."""
    if len(stored.positions) < len(target):
        title, (first, *others) = "Predicting the target", models.values()
        if first.columns and all(_same_encoder(first, other) for other in others):
            heads = [model.head for model in models.values()]
            return dict(
                zip(models, inference.by_each_head(first, heads, target, title), strict=True)
            )
        return {name: inference.probabilities(one, target, title) for name, one in models.items()}
    return {name: classified(one, stored.target.features[name]) for name, one in models.items()}


def classified(model: Network, features: np.ndarray) -> np.ndarray:
    parts = np.split(features, range(inference.BLOCK, len(features), inference.BLOCK))
    return np.concatenate([inference.classify(model, part) for part in parts])
