"""Adapting on frozen features: label the target by committee, then fit a head to those labels."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from pydantic import Field
from scipy.optimize import minimize_scalar

from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.space import Space, common_space, lift, plane_height
from acclimate.models.heads import SphereHead
from acclimate.runtime.seeding import numpy_generator
from acclimate.stages.base import Stage
from acclimate.stages.solved.committee import NEIGHBOURS, ROUNDS, vote
from acclimate.stages.solved.logistic import fit_logistic, logistic_probabilities
from acclimate.stages.state import Context, State

HEAD_WHITENING = 0.5
HEAD_RIDGE = 1e-5
SOURCE_SHARE_IN_HEAD = 0.05


class PropagateConfig(Stage):
    neighbours: int = Field(NEIGHBOURS, ge=0)
    rounds: int = Field(ROUNDS, ge=0)
    components: int | None = Field(None, ge=1)
    landmarks: int = Field(1000, ge=0)
    sample: int = Field(10_000, ge=10)

    @property
    def reads_target(self) -> bool:
        return True

    def run(self, state: State, context: Context) -> State:
        features, source = state.embed_source(context.seed)
        target, shares = state.embed_target(self.sample), state.domains.target_shares
        result = propagate(
            features, source.labels, source.origins, target, shares, self, context.seed
        )
        state.model.head = result.head.to(state.model.device)
        domains = replace(state.domains, estimated_shares=result.shares)
        return replace(state, domains=domains, agreement=result.agreement)


@dataclass(frozen=True)
class Propagated:
    head: SphereHead
    shares: np.ndarray
    agreement: float


def propagate(
    labelled: np.ndarray,
    labels: np.ndarray,
    origins: np.ndarray,
    target: np.ndarray,
    stated_shares: np.ndarray | None,
    config: PropagateConfig,
    seed: int,
) -> Propagated:
    space = common_space(labelled, labels, origins, target, config.components)
    classes = len(space.means)

    def source_only() -> np.ndarray:
        return logistic_probabilities(fit_logistic(labelled, labels, classes), target)

    result = vote(space, stated_shares, source_only, config.neighbours, config.rounds)
    head = _distil(space, result.probabilities, config.landmarks, seed)
    shares = np.bincount(result.probabilities.argmax(1), minlength=classes) / len(target)
    return Propagated(head, shares, result.agreement)


@torch.no_grad()
def _distil(
    space: Space,
    probabilities: np.ndarray,
    landmarks: int,
    seed: int,
) -> SphereHead:
    """Kernel ridge regression onto the committee's probabilities.

    Source items, moved onto the target, take a small part: they keep a class that this sample
    of the target lacks available to later items.
    """
    count, classes = probabilities.shape
    labels, from_target = space.labels, space.origins == FROM_TARGET
    offset = probabilities.mean(0) @ space.means
    factors = space.whitening(HEAD_WHITENING)
    rows = np.concatenate([space.target, space.labelled - offset * ~from_target[:, None]]) * factors
    height = plane_height(rows)
    points = torch.from_numpy(lift(rows, height))

    head = SphereHead(len(space.axes), len(factors), min(landmarks, count), classes)
    head.rooted.copy_(torch.from_numpy(space.rooted))
    head.centre.copy_(torch.from_numpy(space.target_centre))
    head.projection.copy_(torch.from_numpy(space.axes * factors / height))
    head.landmarks.copy_(points[numpy_generator(seed, "landmarks").permutation(count)[:landmarks]])
    if len(head.landmarks) > 1:
        # A landmark's influence fades over the distance to its tenth neighbour.
        similarity = (head.landmarks @ head.landmarks.T).topk(min(11, len(head.landmarks))).values
        head.sharpness.copy_(1 / (1 - similarity[:, -1].median()).clamp_min(0.01))

    wanted = torch.from_numpy(
        np.concatenate([probabilities, np.eye(classes, dtype=np.float32)[labels]])
    )
    labelled_weights = np.where(from_target, 1 / count, SOURCE_SHARE_IN_HEAD / len(labels))
    weights = torch.from_numpy(np.concatenate([np.full(count, 1 / count), labelled_weights]))
    basis = head.basis(points).double()
    weighted = basis * weights[:, None]
    gram = weighted.T @ basis + HEAD_RIDGE * torch.eye(basis.shape[1])
    solution = torch.linalg.solve(gram, weighted.T @ (wanted - 1 / classes).double())

    scores = basis[:count] @ solution
    scale = minimize_scalar(
        lambda scale: -float((wanted[:count] * (scale * scores).log_softmax(1)).sum()),
        bounds=(1, 30),
    ).x
    head.weight.copy_(scale * solution.T)
    return head
