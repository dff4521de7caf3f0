"""Which model is delivered, and why. Every recipe and every update ends here.

All of it is a pure function of plain evidence. The source-only model is the one to beat, and the
first rule that speaks against the adapted one keeps it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from scipy.special import stdtrit

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.store.summary import Role, Word

FEWEST_TARGET = 20
TOLERABLE_LOSS, CLEAR_LEAD = 0.03, 0.05
CLEAR_LOSS = 0.15
SWEEPING_CHANGE, GROUPING_PER_CHANGE = 0.2, 1 / 5
PLAUSIBLE, LEAST_SHIFT = 0.5, 0.25
WIN_LEVEL, LOSS_LEVEL, CLAIM_LEVEL = 0.95, 0.8, 0.9
"""One-sided. Several adapters are tried on the groups, so a win needs more proof than a loss."""


@dataclass(frozen=True)
class Validation:
    """A candidate against the source-only model, under shifts simulated on the source."""

    gains: Mapping[str, float]
    """By kind of scenario."""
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
        count = len(self.each)
        return float(
            stdtrit(count - 1, level) * stdev(self.each) * (1 / count + of_one_more) ** 0.5
        )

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
        """Whether one more group would gain too, and not merely most on average."""
        return self.mean > self._margin(CLAIM_LEVEL, of_one_more=True)


@dataclass(frozen=True)
class Candidate:
    name: str
    description: str
    obstacle: str | None = None
    """Why it was not worth trying."""
    validation: Validation | None = None
    """None if it has an obstacle, or is a network, which costs too much to validate."""
    on_groups: GroupGains | None = None
    """Real shifts. Where they show a win or a loss, nothing is simulated."""
    adapter: Adapter | None = None


@dataclass(frozen=True)
class Checks:
    """The best candidate against the source-only model, on the target and without its labels."""

    word: Word = "unsure"
    changed: float = 0
    """The share of the predictions."""
    neighbour_gain: float = 0
    """In agreement with the most similar source items, whichever way round is better for it."""
    grouping_gain: float = 0
    plausibility: float = 0
    """The source-only model's agreement with the most similar source items."""
    shift: float = 0


@dataclass(frozen=True)
class Evidence:
    candidates: Sequence[Candidate] = ()
    """In order of preference. There are none if nothing read the target."""
    checks: Checks = field(default_factory=Checks)
    by_labels: Word | None = None
    """What the user's labels for the target say, which outweighs all the rest."""
    needs_proof: bool = False
    """Whether labels must show a gain, where it is otherwise enough that they show no loss."""
    collapsed: bool = False
    priors_stated: bool = False
    fallback: bool = True
    """False where the user's recipe asks for the adapted model, whatever the checks say."""
    validates: bool = True
    """Whether the recipe's last stage validates candidates, and so asks for their guards."""


@dataclass(frozen=True)
class OwnEvidence:
    """The user's estimator against acclimate's source-only model."""

    deficit: float
    """How far acclimate's trails on held-out source items."""
    allowance: float
    shares_flaw: bool
    """Whether theirs mostly gives the answers that adapting replaced."""


@dataclass(frozen=True)
class Delivery:
    role: Role
    reason: str
    """Completes "you get the ... model because ..."."""
    rule: str | None = None
    """The one that kept the source-only model."""


def nothing_to_adapt(diagnosis: Diagnosis) -> str | None:
    """An obstacle to every candidate. Stated priors are a reason to adapt in themselves."""
    if not diagnosis.priors_stated and diagnosis.target_items < FEWEST_TARGET:
        return "the target has too few items to adapt to"
    if not diagnosis.priors_stated and not diagnosis.is_shifted:
        return "the target looks just like the source, so there is no shift to repair"
    return None if diagnosis.can_validate else "the source has too few items to test adapting on"


def failure(candidate: Candidate) -> str | None:
    """It must hold its own with no shift, and on average over all the scenarios."""
    if candidate.on_groups and candidate.on_groups.loses:
        return "adapting lost to it on the source's held-out groups"
    if (found := candidate.validation) and (
        found.gains.get("plain", 0) < -found.allowance
        or found.mean < -max(TOLERABLE_LOSS, found.allowance)
    ):
        return "adapting lost to it under shifts simulated on the source"
    if found and found.mean <= found.margin:
        return "adapting did not clearly win under shifts simulated on the source"
    return candidate.obstacle


def own_obstacle(candidate: Candidate, own: OwnEvidence) -> str | None:
    """The checks see only acclimate's features, so they would favour it over what knows more."""
    found = candidate.on_groups or candidate.validation
    gain = max(0, found.mean) if found else 0
    if own.deficit > own.allowance + gain:
        return "it beats acclimate's on the source by more than adapting is likely to gain"
    return None if own.shares_flaw else "it does not have the flaw that adapting would repair"


def is_doubtful(candidate: Candidate) -> bool:
    """Whether it lost with no shift, and earned its place only by the allowance."""
    found = candidate.validation
    return bool(found and found.gains.get("plain", 0) < -TOLERABLE_LOSS)


def best_candidate(candidates: Sequence[Candidate]) -> Candidate:
    """The first that earns its place. A surer win on the groups displaces it, and if it is
    doubtful so does a clear lead.

    If none does, it is the best of those that changed something on the groups, or else the last.
    """
    if not (earned := [one for one in candidates if not failure(one)]):
        tried = {c.on_groups.mean: c for c in candidates if c.on_groups and any(c.on_groups.each)}
        return tried[max(tried)] if tried else candidates[-1]
    wins = {one.on_groups.least: one for one in earned if one.on_groups and one.on_groups.wins}
    if wins and earned[0].on_groups:
        return wins[max(wins)]
    if is_doubtful(first := earned[0]) and first.validation:
        means = {one.validation.mean: one for one in earned if one.validation}
        return means[max(means)] if max(means) > first.validation.mean + CLEAR_LEAD else first
    return first


def _is_guarded(evidence: Evidence) -> bool:
    return evidence.fallback or evidence.validates


def _is_second_guessed(evidence: Evidence) -> bool:
    """Stated priors are the user's own knowledge, which only a verdict of "hurt" overrules."""
    return _is_guarded(evidence) and not evidence.priors_stated


def _collapse(evidence: Evidence) -> str | None:
    return "adapting collapsed" if evidence.collapsed else None


def _no_candidate(evidence: Evidence) -> str | None:
    return None if evidence.candidates else "the recipe adapts nothing"


def _none_earned(evidence: Evidence) -> str | None:
    failures = list(map(failure, evidence.candidates))
    return failures[0] if _is_guarded(evidence) and all(failures) else None


def _hurt(evidence: Evidence) -> str | None:
    is_hurt = evidence.fallback and evidence.checks.word == "hurt"
    return "the checks on the target say that adapting hurt" if is_hurt else None


def _contradiction(evidence: Evidence) -> str | None:
    if _is_second_guessed(evidence) and evidence.checks.neighbour_gain < -CLEAR_LOSS:
        return "the adapted labels are at odds with the most similar source items"
    return None


def _sweeping_change(evidence: Evidence) -> str | None:
    """This is how it looks when adapting undoes a real change in the class priors."""
    checks = evidence.checks
    if (
        _is_second_guessed(evidence)
        and checks.changed >= SWEEPING_CHANGE
        and checks.grouping_gain < GROUPING_PER_CHANGE * checks.changed
        and checks.plausibility >= PLAUSIBLE
        and checks.shift >= LEAST_SHIFT
    ):
        return "adapting changes many plausible labels without following the target's groups better"
    return None


Rule = Callable[[Evidence], str | None]
RULES: dict[str, Rule] = {
    "collapse": _collapse,
    "no candidate": _no_candidate,
    "none earned": _none_earned,
    "hurt": _hurt,
    "contradiction": _contradiction,
    "sweeping change": _sweeping_change,
}


def deliver(evidence: Evidence, rules: Mapping[str, Rule] = RULES) -> Delivery:
    if evidence.by_labels == "hurt":
        return Delivery("baseline", "your labels show it to be the better one", "labels")
    if evidence.by_labels == "unsure" and evidence.needs_proof:
        return Delivery("baseline", "your labels do not show a better one", "labels")
    if evidence.by_labels:
        return Delivery("adapted", "your labels do not speak against it")
    for name, rule in rules.items():
        if reason := rule(evidence):
            return Delivery("baseline", reason, name)
    gains = best_candidate(evidence.candidates).on_groups if evidence.candidates else None
    if gains and gains.wins:
        return Delivery("adapted", "that won on the source's held-out groups")
    if evidence.validates:
        return Delivery("adapted", "that held its own under shifts simulated on the source")
    return Delivery(
        "adapted", "nothing speaks against it" if evidence.fallback else "the recipe asks for it"
    )
