"""Make-believe targets, cut from source items that the reference has not seen."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from torch import nn

from acclimate.data.domains import FROM_TARGET
from acclimate.geometry.shares import with_shares
from acclimate.stages.solved.candidates import Candidate
from acclimate.stages.solved.corrections import to_source_units
from acclimate.stages.solved.problem import Problem, probabilities
from acclimate.stages.solved.reference.blend import Reference, without

ENOUGH_ITEMS, MOST_ITEMS = 250, 600
ITEMS_PER_CLASS = 20
SKEW = 2.0
"""Classes become up to this many times more or less common."""

Kind = Literal["plain", "skewed", "moved"]


@dataclass(frozen=True)
class Scene:
    kind: Kind
    problem: Problem
    reference: nn.Module
    truth: np.ndarray
    before: np.ndarray
    """The reference's probabilities."""

    def score(self, probabilities: np.ndarray) -> float:
        return self.problem.score(probabilities, self.truth)


def stage_scenes(reference: Reference) -> list[Scene]:
    """Held-out items as they are, with skewed class shares, and moved as the target has moved."""
    whole, scenes = reference.problem, list[Scene]()
    generator = np.random.default_rng(whole.seed)
    scales, offsets = to_source_units(whole)
    # A target is one domain, so of several sources only the largest plays it.
    origin = np.bincount(whole.origins[whole.origins != FROM_TARGET]).argmax()
    for fold in reference.folds:
        held = generator.permutation(fold.held[whole.origins[fold.held] == origin])
        held = held[: max(MOST_ITEMS, min(ITEMS_PER_CLASS * whole.classes, 5 * MOST_ITEMS))]
        rest, rows, truth = without(whole, fold.held), whole.source[held], whole.labels[held]
        if len(np.unique(truth)) < 2 or not rest.source_shares.all():
            continue
        tilt = SKEW ** generator.permutation(np.linspace(-1, 1, whole.classes))
        skews = [with_shares(truth, whole.source_shares * tilt**way, generator) for way in (1, -1)]
        targets: list[tuple[Kind, np.ndarray, np.ndarray]] = [
            ("plain", rows, truth),
            ("skewed", rows[skews[0]], truth[skews[0]]),
            ("skewed", rows[skews[1]], truth[skews[1]]),
            ("moved", ((rows - offsets[-1]) / scales[-1]).astype(np.float32), truth),
        ]
        for kind, target, labels in targets:
            shares = np.bincount(labels, minlength=whole.classes) / len(labels)
            stated = None if whole.stated_shares is None else shares
            problem = replace(rest, target=target, stated_shares=stated)
            scenes.append(Scene(kind, problem, fold.head, labels, probabilities(fold.head, target)))
        if sum(len(scene.truth) for scene in scenes if scene.kind == "plain") >= ENOUGH_ITEMS:
            break
    return scenes


def lead(candidate: Candidate, scenes: list[Scene]) -> tuple[float, float]:
    """The candidate's mean lead over the reference, and about its standard error."""
    leads, changed, items = [], 0, 0
    for scene in scenes:
        after = candidate.rehearse(scene.problem, scene.reference)
        leads.append(scene.score(after) - scene.score(scene.before))
        changed += np.sum(after.argmax(1) != scene.before.argmax(1))
        items += len(after)
    return float(np.mean(leads)), float(np.sqrt(changed + 1) / items)
