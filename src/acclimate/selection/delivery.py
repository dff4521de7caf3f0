"""The delivery policy: which model the user gets, and why.

Every command that chooses a model ends in `deliver`, which is a pure function of plain evidence.
The baseline is the model to beat, and the first rule that speaks against the adapted model keeps
the baseline.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from scipy.special import stdtrit

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.models.feature_space import FEWEST_TARGET as FEWEST_TARGET
from acclimate.store.summary import Role, Word

TOLERABLE_LOSS, CLEAR_LEAD = 0.03, 0.05
"""Under simulated shifts: a loss that is forgiven, and a lead that displaces a doubtful choice."""
CLEAR_LOSS = 0.15
"""Of agreement with the most similar source items."""
SWEEPING_CHANGE, GROUPING_PER_CHANGE = 0.2, 1 / 5
"""Changing this share of the labels must be paid for by following the target's groups better."""
PLAUSIBLE, LEAST_SHIFT = 0.5, 0.25
"""Of `Checks.plausibility` and `Checks.shift`. A smaller shift is little more than new priors."""
WIN_LEVEL, LOSS_LEVEL, CLAIM_LEVEL = 0.95, 0.8, 0.9
"""One-sided. Several adapters are tried on the groups, so a win needs more proof than a loss."""


# The candidates, and how each did where the answers are known.


@dataclass(frozen=True)
class Validation:
    """A candidate against the source-only model, under shifts simulated on the source."""

    gains: Mapping[str, float]
    """By kind of scenario. "plain" is the one with no shift."""
    allowance: float
    """How far it may trail through noise alone."""
    margin: float = -math.inf
    """How far it must lead on average, where no check on the target will follow."""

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

    def _margin(self, level: float, of_one_more: bool = False) -> float:
        """Return Student's margin for the mean gain, or for the gain on one more group."""
        count = len(self.each)
        error = stdev(self.each) * math.sqrt(1 / count + of_one_more)
        return float(stdtrit(count - 1, level) * error)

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
    def is_reliable(self) -> bool:
        """Whether one more group would gain too, and not merely most groups on average."""
        return self.mean > self._margin(CLAIM_LEVEL, of_one_more=True)


@dataclass(frozen=True)
class Candidate:
    """One way to adapt, with what is known about it."""

    name: str
    description: str
    obstacle: str | None = None
    """Why it was not worth trying."""
    validation: Validation | None = None
    """None if it has an obstacle, or is a network, which costs too much to validate."""
    on_groups: GroupGains | None = None
    """These are real shifts. Where they show a win or a loss, nothing is simulated."""
    adapter: Adapter | None = None


def nothing_to_adapt(diagnosis: Diagnosis) -> str | None:
    """Return an obstacle to every candidate. Stated class priors are a reason to adapt."""
    if not diagnosis.priors_stated and diagnosis.target_items < FEWEST_TARGET:
        return "the target has too few items to adapt to"
    if not diagnosis.priors_stated and not diagnosis.is_shifted:
        return "the target looks just like the source, so there is no shift to repair"
    return None if diagnosis.can_validate else "the source has too few items to test adapting on"


def failure(candidate: Candidate) -> str | None:
    """Return why a candidate has not earned its place, or None if it has.

    It must hold its own with no shift, and on average over all the scenarios.
    """
    if candidate.on_groups and candidate.on_groups.loses:
        return "adapting lost to it on the source's held-out groups"
    if found := candidate.validation:
        loses_on_average = found.mean < -max(TOLERABLE_LOSS, found.allowance)
        if loses_on_average or found.gains.get("plain", 0) < -found.allowance:
            return "adapting lost to it under shifts simulated on the source"
        if found.mean <= found.margin:
            return "adapting did not clearly win under shifts simulated on the source"
    return candidate.obstacle


def is_doubtful(candidate: Candidate) -> bool:
    """Return whether it lost with no shift, and so earned its place only by the allowance."""
    found = candidate.validation
    return found is not None and found.gains.get("plain", 0) < -TOLERABLE_LOSS


def best_candidate(candidates: Sequence[Candidate]) -> Candidate:
    """Return the first candidate that earns its place.

    A surer win on the groups displaces it, and if it is doubtful so does a clear lead. If none
    earns its place, this is the best of those that changed something on the groups, or the last.
    """
    if not (earned := [one for one in candidates if not failure(one)]):
        tried = {c.on_groups.mean: c for c in candidates if c.on_groups and any(c.on_groups.each)}
        return tried[max(tried)] if tried else candidates[-1]
    first = earned[0]
    wins = {one.on_groups.least: one for one in earned if one.on_groups and one.on_groups.wins}
    if wins and first.on_groups:
        return wins[max(wins)]
    if is_doubtful(first) and first.validation:
        means = {one.validation.mean: one for one in earned if one.validation}
        return means[max(means)] if max(means) > first.validation.mean + CLEAR_LEAD else first
    return first


# The evidence, and the decision.


@dataclass(frozen=True)
class Checks:
    """The best candidate against the baseline, on the target and without its labels."""

    word: Word = "unsure"
    changed: float = 0
    """The share of the predictions."""
    neighbour_gain: float = 0
    """In agreement with the most similar source items, whichever way round is better for it."""
    grouping_gain: float = 0
    plausibility: float = 0
    """The baseline's agreement with the most similar source items."""
    shift: float = 0


@dataclass(frozen=True)
class Evidence:
    """All that a delivery may depend on."""

    candidates: Sequence[Candidate] = ()
    """In order of preference. There are none if nothing read the target."""
    checks: Checks = Checks()
    has_target: bool = True
    collapse: str | None = None
    """How training collapsed, if it did."""
    priors_stated: bool = False
    fallback: bool = True
    """False where the user's recipe asks for the adapted model, whatever the checks say."""
    validates: bool = True
    """Whether the recipe's last stage validates candidates, and so asks for the vetoes."""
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
        return next((reason for _, reason in vetoes(replace(self, fallback=True))), None)


@dataclass(frozen=True)
class Delivery:
    role: Role
    reason: str
    """Completes "you get the ... model because ..."."""
    rule: str | None = None
    """The name of the rule that kept the baseline."""


def vetoes(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Yield the name and reason of each label-free rule that speaks against the adapted model."""
    checks, failures = evidence.checks, list(map(failure, evidence.candidates))
    is_guarded = evidence.fallback or evidence.validates
    if evidence.collapse:
        yield "collapse", "adapting collapsed"
    if not evidence.has_target:
        yield "no target", "there is no target"
    elif not evidence.candidates:
        yield "no candidate", "the recipe adapts nothing"
    elif is_guarded and all(failures):
        yield "none earned", str(failures[0])
    if evidence.fallback and checks.word == "hurt":
        yield "hurt", "the checks on the target say that adapting hurt"
    # Stated priors are the user's own knowledge, which only a verdict of "hurt" overrules.
    if not is_guarded or evidence.priors_stated:
        return
    if checks.neighbour_gain < -CLEAR_LOSS:
        yield "contradiction", "the adapted labels are at odds with the most similar source items"
    # This is how it looks when adapting undoes a real change in the class priors.
    is_sweeping = checks.changed >= SWEEPING_CHANGE and checks.plausibility >= PLAUSIBLE
    is_pointless = checks.grouping_gain < GROUPING_PER_CHANGE * checks.changed
    if is_sweeping and is_pointless and checks.shift >= LEAST_SHIFT:
        why = "adapting changes many plausible labels without following the target's groups better"
        yield "sweeping change", why


def deliver(evidence: Evidence, without: str | None = None) -> Delivery:
    """Choose between the baseline and the adapted model.

    `without` names a veto to leave out, so that a benchmark can measure what it is worth.
    """
    if evidence.by_labels == "hurt":
        return Delivery("baseline", "your labels show it to be the better one", "labels")
    if evidence.by_labels == "unsure" and evidence.needs_proof:
        return Delivery("baseline", "your labels do not show a better one", "labels")
    if evidence.by_labels:
        return Delivery("adapted", "your labels do not speak against it")

    if evidence.against_predictions == "helped":
        return Delivery("adapted", "it appears to be better than yours")
    if word := evidence.against_predictions:
        reason = "it is the better one" if word == "hurt" else "none has been shown to beat it"
        return Delivery("baseline", reason, "unbeaten")
    if evidence.leak:
        flaw = "gives the label away in the source but hardly varies in the target"
        return Delivery("adapted", f"yours owes its score to {evidence.leak}, which {flaw}")

    for rule, reason in vetoes(evidence):
        if rule != without:
            return Delivery("baseline", reason, rule)
    if (best := evidence.best) and best.on_groups and best.on_groups.wins:
        return Delivery("adapted", "that won on the source's held-out groups")
    if evidence.validates:
        return Delivery("adapted", "that held its own under shifts simulated on the source")
    reason = "nothing speaks against it" if evidence.fallback else "the recipe asks for it"
    return Delivery("adapted", reason)
