"""The delivery policy: which model the user gets, and why.

Every command that chooses a model ends in `deliver`, which is a pure function of plain evidence.
The baseline is the model to beat, and the first rule that speaks against the adapted model keeps
the baseline.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from scipy.special import stdtr, stdtrit

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.models.feature_space import FEWEST_TARGET as FEWEST_TARGET
from acclimate.store.summary import Role, Word

TOLERABLE_LOSS = 0.03
"""A loss that is forgiven under simulated shifts, or that an audit need not rule out."""
STANDARD_ERRORS = 2
"""A smaller gain or loss is taken for noise."""
WIN_LEVEL, LOSS_LEVEL = 0.95, 0.8
"""One-sided. Several adapters are tried on the groups, so a win needs more proof than a loss."""
TOO_FEW = "the target has too few items to adapt to"


# The candidates, and how each did where the answers are known.


@dataclass(frozen=True)
class Validation:
    """A candidate against the source-only model, under shifts simulated on the source."""

    gains: Mapping[str, float]
    """By kind of scenario. "plain" is the one with no shift."""
    allowance: float
    """How far it may trail through noise alone."""
    margin: float
    """How far it must lead on average."""

    @property
    def mean(self) -> float:
        return fmean(self.gains.values())


@dataclass(frozen=True)
class GroupGains:
    """A candidate against the source-only model, on each of the source's held-out groups."""

    each: tuple[float, ...]
    is_further: bool = False
    """Whether the target lies beyond them all. A loss under smaller shifts then says little."""

    @property
    def mean(self) -> float:
        return fmean(self.each)

    def _margin(self, level: float) -> float:
        """Return Student's margin for the mean gain."""
        count = len(self.each)
        return float(stdtrit(count - 1, level) * stdev(self.each) / math.sqrt(count))

    @property
    def least(self) -> float:
        """A lower bound on the mean gain."""
        return self.mean - self._margin(WIN_LEVEL)

    @property
    def wins(self) -> bool:
        return self.least > 0

    @property
    def loses(self) -> bool:
        return not self.is_further and self.mean + self._margin(LOSS_LEVEL) < 0

    @property
    def chance(self) -> float:
        """That one more group would gain too."""
        count = len(self.each)
        spread = stdev(self.each) * math.sqrt(1 + 1 / count) + 1e-12
        return float(stdtr(count - 1, self.mean / spread))


@dataclass(frozen=True)
class Candidate:
    """One way to adapt, with what is known about it."""

    name: str
    description: str
    obstacle: str | None = None
    """Why it was not worth trying."""
    validation: Validation | None = None
    """Only a model of a number has one, and only if it has no obstacle."""
    on_groups: GroupGains | None = None
    """These are real shifts. Where they show a win or a loss, nothing is simulated."""
    adapter: Adapter | None = None


def nothing_to_adapt(diagnosis: Diagnosis) -> str | None:
    """Return an obstacle to every candidate. Stated class priors are a reason to adapt."""
    if not diagnosis.priors_stated and diagnosis.target_items < FEWEST_TARGET:
        return TOO_FEW
    if not diagnosis.priors_stated and not diagnosis.is_shifted:
        return "the target looks just like the source, so there is no shift to adapt to"
    return None if diagnosis.can_validate else "the source has too few items to test adapting on"


def failure(candidate: Candidate) -> str | None:
    """Return why a candidate must not be delivered, or None if it may be.

    It must do no worse than the baseline with no shift, and better on average over all scenarios.
    """
    if candidate.on_groups and candidate.on_groups.loses:
        return "adapting did worse on average in tests on the source's held-out groups"
    if found := candidate.validation:
        loses_on_average = found.mean < -max(TOLERABLE_LOSS, found.allowance)
        if loses_on_average or found.gains.get("plain", 0) < -found.allowance:
            return "adapting did worse in tests with shifts simulated on the source"
        if found.mean <= found.margin:
            return "adapting did not do clearly better in tests with shifts simulated on the source"
    return candidate.obstacle


def best_candidate(candidates: Sequence[Candidate]) -> Candidate:
    """Return the first candidate that may be delivered, unless another wins more surely on groups.

    If none may be, return the best of those that changed something on the groups, or the last.
    """
    if not (earned := [one for one in candidates if not failure(one)]):
        tried = {c.on_groups.mean: c for c in candidates if c.on_groups and any(c.on_groups.each)}
        return tried[max(tried)] if tried else candidates[-1]
    first = earned[0]
    wins = {one.on_groups.least: one for one in earned if one.on_groups and one.on_groups.wins}
    return wins[max(wins)] if wins and first.on_groups else first


# The evidence, and the decision.


@dataclass(frozen=True)
class Evidence:
    """All that a delivery may depend on."""

    candidates: Sequence[Candidate] = ()
    """In order of preference. There are none if nothing read the target."""
    has_target: bool = True
    collapse: str | None = None
    """How training collapsed, if it did."""
    fallback: bool = True
    """False where the user's recipe asks for the adapted model, whatever speaks against it."""
    by_labels: Word | None = None
    """What the user's labels for the target say, which outweighs all the rest."""
    needs_proof: bool = False
    """Whether labels must show a gain, where it is otherwise enough that they show no loss."""
    against_predictions: Word | None = None
    """The verdict, where the baseline is a model of the user's that only its predictions show."""
    leak: str | None = None
    """The columns to which the user's estimator owes its lead, and which the target lacks."""

    @property
    def best(self) -> Candidate | None:
        return best_candidate(self.candidates) if self.candidates else None

    @property
    def objection(self) -> str | None:
        """Why `auto` would keep the baseline, whatever the user's recipe asks for."""
        return _objection(replace(self, fallback=True))


@dataclass(frozen=True)
class Delivery:
    role: Role
    reason: str
    """Completes "you get the ... model because ..."."""


def _objection(evidence: Evidence) -> str | None:
    """Return what speaks against the adapted model without labels, if anything does."""
    if evidence.collapse:
        return "the training on the target collapsed"
    if not evidence.has_target:
        return "there is no target"
    if not evidence.candidates:
        return "this recipe does not adapt to the target"
    if not (evidence.fallback and all(map(failure, evidence.candidates))):
        return None
    # The report shows the best candidate's scores on the groups, so the reason must be about it.
    best = best_candidate(evidence.candidates)
    return failure(best if best.on_groups and any(best.on_groups.each) else evidence.candidates[0])


def deliver(evidence: Evidence) -> Delivery:
    """Choose between the baseline and the adapted model."""
    if evidence.by_labels == "hurt":
        return Delivery("baseline", "your labels show that it is the better model")
    if evidence.by_labels == "unsure" and evidence.needs_proof:
        return Delivery("baseline", "your labels do not show that another model is better")
    if evidence.by_labels:
        return Delivery("adapted", "your labels show no sign that it is worse")

    if evidence.against_predictions == "helped":
        return Delivery("adapted", "your labels show that it is better than your model")
    if word := evidence.against_predictions:
        is_better = "your labels show that it is the better model"
        no_proof = "no labels have shown that acclimate's model is better"
        return Delivery("baseline", is_better if word == "hurt" else no_proof)
    if evidence.leak:
        flaw = "reveals the label in the source but hardly varies in the target"
        return Delivery("adapted", f"your model depends on {evidence.leak}, which {flaw}")

    if objection := _objection(evidence):
        return Delivery("baseline", objection)
    if (best := evidence.best) and best.on_groups and best.on_groups.wins:
        return Delivery("adapted", "it did better in tests on the source's held-out groups")
    if best and best.validation:
        return Delivery("adapted", "it did better in tests with shifts simulated on the source")
    usual = "adapting usually improves the results on data like yours"
    return Delivery("adapted", usual if evidence.fallback else "the recipe asks for it")
