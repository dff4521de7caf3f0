"""Choosing how to adapt. A candidate must earn its place on the source, whose labels are known."""

from dataclasses import dataclass, field

import numpy as np
from torch import nn

from acclimate.adapters.corrections import explained_by_shares
from acclimate.adapters.registry import NORMALISING, SHARES, Candidate, Committee
from acclimate.geometry.priors import class_overlap, likeliest_priors, priors_differ
from acclimate.geometry.shift import Shift
from acclimate.learners.feature_set import probabilities
from acclimate.learners.source_only import SourceOnly
from acclimate.selection.scenarios import Kind, Scenario, lead, make_scenarios

FEWEST_TARGET = 20
MOST_OVERLAP = 0.1
"""Where classes overlap, a change in their shares and a displacement look the same, and look-alike
items need not share a class. Only a correction that the shares alone explain is then safe."""
MOSTLY_OUTSIDE = 0.9
"""Only then can the target not be another selection from the source's own population."""
NEGLIGIBLE = 0.01
HANDICAP, MANY_FEATURES = 0.25, 100
"""With many features, a rehearsal's small target hampers self-training. There, and beyond noise,
a candidate may trail by this share of the reference's own errors."""
TOLERABLE, CLEAR_MARGIN = 0.03, 0.05

NO_SHIFT = "the target looks just like the source, so there is no shift to repair"
OVERLAP = "the classes overlap too much for the target's own structure to be a safe guide"


@dataclass(frozen=True)
class Choice:
    head: nn.Module
    """The best adapted candidate's, whether or not it earned its place."""
    candidate: str
    refusal: str | None
    """Why the reference is delivered instead, if it is."""
    gains: dict[str, dict[str, float]] = field(default_factory=dict)
    """Each rehearsed candidate's lead over the reference, by kind of scene."""


def unshifted(shift: Shift, held_out: np.ndarray, on_target: np.ndarray) -> bool:
    return not shift.significant and not priors_differ(held_out, on_target)


def overlaps(held_out: np.ndarray, labels: np.ndarray, source_priors: np.ndarray) -> bool:
    return class_overlap(held_out, labels, source_priors) > MOST_OVERLAP


class _Rehearsal:
    def __init__(self, reference: SourceOnly) -> None:
        self.reference = reference
        self.scenarios: dict[Kind, list[Scenario]] = {}
        for scenario in make_scenarios(reference):
            self.scenarios.setdefault(scenario.kind, []).append(scenario)
        self.gains: dict[str, dict[str, float]] = {}

    def mean_gain(self, candidate: Candidate) -> float:
        return float(np.mean(list(self.gains[candidate.name].values())))

    def passes(self, candidate: Candidate) -> bool:
        """It must hold its own with no shift, and on average over all the scenes."""
        reference = self.reference
        error = 1 - reference.problem.score(reference.held_out, reference.held_out_labels)
        plain, noise = lead(candidate, self.scenarios["plain"])
        hampered = reference.problem.measured.sum() >= MANY_FEATURES
        allowance = hampered * HANDICAP * error + 2 * noise
        gains = self.gains[candidate.name] = {"plain": plain}
        if plain < -allowance:
            return False
        gains |= {kind: lead(candidate, self.scenarios[kind])[0] for kind in ("skewed", "moved")}
        return self.mean_gain(candidate) >= -max(TOLERABLE, allowance)

    def repairs(self, candidate: Candidate) -> bool:
        """Whether it wins more if the target has moved than it loses if the shares have."""
        gains = self.gains[candidate.name]
        return gains["moved"] + min(0, gains["skewed"]) > NEGLIGIBLE

    def leaves_reference_whole(self, on_target: np.ndarray) -> bool:
        """Whether the shift is in features that it does not lean on, and it stays as sure."""
        plain, moved = (
            np.mean([scenario.score(scenario.before) for scenario in self.scenarios[kind]])
            for kind in ("plain", "moved")
        )
        lost_confidence = self.reference.held_out.max(1).mean() - on_target.max(1).mean()
        return bool(max(plain - moved, lost_confidence) < NEGLIGIBLE)


def _bold(rehearsal: _Rehearsal, committee: Committee, on_target: np.ndarray) -> Candidate | str:
    """A candidate that reads the target's own structure and is safe here, or why there is none."""
    reference = rehearsal.reference
    priors = reference.problem.source_priors
    if overlaps(reference.held_out, reference.held_out_labels, priors):
        return OVERLAP
    if rehearsal.leaves_reference_whole(on_target):
        return "the shift does not seem to trouble it"
    normalises = (
        reference.shift.outside >= MOSTLY_OUTSIDE
        and rehearsal.passes(NORMALISING)
        and rehearsal.repairs(NORMALISING)
    )
    if not rehearsal.passes(committee):
        return NORMALISING if normalises else "adapting lost to it in a rehearsal on the source"
    # The rehearsed move is just what normalising undoes, so it wins only by a clear margin.
    if (
        normalises
        and rehearsal.mean_gain(NORMALISING) > rehearsal.mean_gain(committee) + CLEAR_MARGIN
    ):
        return NORMALISING
    return committee


def choose(reference: SourceOnly, committee: Committee | None = None) -> Choice:
    problem = reference.problem
    on_target = probabilities(reference.head, problem.target)
    gentle = SHARES.fit(problem, reference.head)
    if problem.stated_priors is None:
        if len(problem.target) < FEWEST_TARGET:
            return Choice(gentle, SHARES.name, "the target has too few items to adapt to")
        if unshifted(reference.shift, reference.held_out, on_target):
            return Choice(gentle, SHARES.name, NO_SHIFT)
    rehearsal = _Rehearsal(reference)
    if not rehearsal.scenarios:
        return Choice(gentle, SHARES.name, "the source has too few items to rehearse on")

    refusal = "only the class shares seem to have changed, and correcting that would not pay"
    priors = problem.stated_priors
    if priors is None:
        priors = likeliest_priors(on_target, problem.source_priors)
    if explained_by_shares(problem, priors) < 1:
        found = _bold(rehearsal, committee or Committee(), on_target)
        if not isinstance(found, str):
            return Choice(found.fit(problem, reference.head), found.name, None, rehearsal.gains)
        refusal = found
    changed = np.mean(probabilities(gentle, problem.target).argmax(1) != on_target.argmax(1))
    earned = changed >= NEGLIGIBLE and rehearsal.passes(SHARES)
    return Choice(gentle, SHARES.name, None if earned else refusal, rehearsal.gains)
