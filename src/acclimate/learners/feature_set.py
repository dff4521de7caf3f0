"""The arrays that solvers work on, and running a solved head over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from acclimate.data.domains import FROM_TARGET, stratified_sample
from acclimate.heads.parts import Mixture
from acclimate.models.formats import Columns

BLOCK = 1024


def accuracy(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(probabilities.argmax(1) == labels))


@dataclass(frozen=True)
class FeatureSet:
    source: np.ndarray
    """float32 (N, D)."""
    labels: np.ndarray
    sample_domain: np.ndarray
    target: np.ndarray
    """float32 (M, D). It may be empty."""
    classes: int
    columns: Columns | None = None
    stated_priors: np.ndarray | None = None
    seed: int = 0
    score: Callable[[np.ndarray, np.ndarray], float] = accuracy
    """Of probabilities against labels, from 0 to 1: what candidates are rehearsed by."""
    unlearnt: bool = False
    """Whether the features are `UnlearntFeatures`."""

    @property
    def source_priors(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=self.classes) / len(self.labels)

    @property
    def measured(self) -> np.ndarray:
        """A mask of the features that are quantities, not indicators of a category or a gap."""
        mask = np.ones(self.source.shape[1], bool)
        for start, stop in self.columns.categories if self.columns else ():
            mask[start:stop] = False
        mask[[flag for _, flag in self.columns.gaps] if self.columns else []] = False
        return mask

    def sampled(self, most: int) -> "FeatureSet":
        """With about `most` source items, every class and every labelled target item among them."""
        share = min(1, most / len(self.labels))
        chosen = stratified_sample(self.labels, share, self.seed, "sample", least=10)
        return self.with_source(np.flatnonzero(chosen | (self.sample_domain == FROM_TARGET)))

    def with_source(self, index: np.ndarray) -> "FeatureSet":
        return replace(
            self,
            source=self.source[index],
            labels=self.labels[index],
            sample_domain=self.sample_domain[index],
        )


def probabilities(head: nn.Module, features: np.ndarray) -> np.ndarray:
    """float32 (N, classes)."""
    with torch.inference_mode():
        parts = torch.tensor(features, dtype=torch.float32).split(BLOCK)
        return torch.cat([head(part).softmax(1) for part in parts]).numpy()


def mixture(
    problem: FeatureSet, parts: Sequence[nn.Module], **values: np.ndarray | float
) -> Mixture:
    """`values` set the buffers of that name."""
    readings = len(np.atleast_2d(values.get("scales", 1)))
    head = Mixture(list(parts), readings, problem.source.shape[1], problem.classes)
    for name, value in values.items():
        head.get_buffer(name).copy_(torch.as_tensor(value))
    return head
