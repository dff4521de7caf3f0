"""A target with groups of its own: each is adapted to, judged and reported by itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from acclimate.console import counted, say, silenced
from acclimate.data.labels import natural_order
from acclimate.models.heads import Head
from acclimate.models.learners.linear import fit_gate
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.regression import Regression, as_regression
from acclimate.pipeline.outcome import Outcome, Samples
from acclimate.selection.delivery import FEWEST_TARGET, best_candidate
from acclimate.selection.groups import ASSUMPTIONS, joint_name
from acclimate.selection.verdict import Verdict
from acclimate.store.summary import Estimate, Groups, Role, TargetGroup, Word

MOST_PARTS = 40
TOLD_APART = 0.75
"""Groups whose items the gate places less often than this are more nearly one domain."""
ROLES: tuple[Role, ...] = ("baseline", "adapted")


@dataclass(frozen=True)
class Part:
    name: str
    samples: Samples
    is_one: bool
    """False for the small groups, which are taken together."""

    @property
    def items(self) -> int:
        return len(self.samples.domains.target)


def target_parts(samples: Samples) -> list[Part]:
    if (groups := samples.domains.target_groups) is None:
        return []
    sizes = pd.Series(groups).value_counts(sort=False).sort_values(ascending=False, kind="stable")
    large = sorted(sizes.index[sizes >= FEWEST_TARGET][:MOST_PARTS], key=natural_order)
    rest = sorted(sizes.index.difference(large), key=natural_order)
    return [
        Part(joint_name(names), samples.within(np.flatnonzero(members)), len(names) == 1)
        for names in [*([name] for name in large), rest]
        if (members := pd.Series(groups).isin(names)).any()
    ]


def _row(part: Part, outcome: Outcome, verdict: Verdict) -> TargetGroup:
    tried = outcome.evidence.candidates if outcome.delivered == "adapted" else ()
    return TargetGroup(
        name=part.name,
        items=part.items,
        adapter=best_candidate(tried).description if tried else None,
        estimates={role: verdict.estimates[role] for role in ROLES},
    )


def _with_rows(outcome: Outcome, rows: list[TargetGroup]) -> Outcome:
    return replace(outcome, groups=(outcome.groups or Groups()).changed(target=rows))


def reported_by_group(
    whole: Outcome, parts: list[Part], judge: Callable[[Part], Verdict]
) -> Outcome:
    """For a target that was adapted to as one."""
    verdicts = map(judge, parts) if len(parts) > 1 else [whole.verdict] * len(parts)
    rows = [_row(part, whole, verdict) for part, verdict in zip(parts, verdicts, strict=True)]
    return _with_rows(whole, rows) if rows else whole


def _mean(estimates: list[Estimate], shares: np.ndarray, narrowing: float = 1) -> Estimate:
    name = "accuracy" if np.isnan(estimates[0].error) else "error"
    middle = shares @ [getattr(one, name) for one in estimates]
    ends = middle + narrowing * (shares @ [one.interval for one in estimates] - middle)
    return Estimate(**{name: middle}, interval=tuple(ends))


def _estimates(each: list[Outcome], shares: np.ndarray, placed: float) -> dict[str, Estimate]:
    """An item that the gate misplaces is counted as if it had not been adapted to.

    The luck of new groups partly evens out. A shift unlike any held-out one may be common to all.
    """
    narrowing = 1.0
    if all(one.verdict.assumptions == ASSUMPTIONS for one in each):
        shared = 1 / len(each[0].groups.held_out) if each[0].groups else 1
        narrowing = np.sqrt((shares @ shares + shared) / (1 + shared))
    before = [one.verdict.estimates["baseline"] for one in each]
    after = [one.verdict.estimates[one.delivered] for one in each]
    mixed = np.concatenate([placed * shares, (1 - placed) * shares])
    return {
        "baseline": _mean(before, shares, narrowing),
        "adapted": _mean(after + before, mixed, narrowing),
    }


def _with_mean_reach(task: Task, tasks: list[Task], shares: np.ndarray) -> Task:
    if not isinstance(task, Regression):
        return task
    return replace(task, reach=float(shares @ [as_regression(one).reach for one in tasks]))


def _word(adapted: list[tuple[Part, Outcome]]) -> Word:
    """That of the groups which hold most of the adapted items."""
    items = pd.Series([part.items for part, _ in adapted])
    shares = items.groupby([one.verdict.word for _, one in adapted]).sum() / items.sum()
    word: Word = shares.idxmax() if shares.max() > 0.5 else "unsure"
    return word


def adapted_by_group(
    whole: Outcome, samples: Samples, parts: list[Part], adapt: Callable[[Part], Outcome]
) -> Outcome | None:
    """None if the groups look alike, or if adapting earns its place in none of them."""
    if sum(part.is_one for part in parts) < 2:
        return None
    encoder, labels = whole.baseline.encoder, samples.domains.source.labels
    gate, placed = fit_gate([encoder.embed(part.samples.target) for part in parts])
    if placed < TOLD_APART:
        return None
    say(f"Adapting to each of the target's {counted(len(parts), 'group')}.")
    with silenced():
        each = list(map(adapt, parts))
    pairs = list(zip(parts, each, strict=True))
    if not (adapted := [pair for pair in pairs if pair[1].delivered == "adapted"]):
        return None

    shares = np.array([part.items for part in parts]) / len(samples.domains.target)
    heads: list[Head] = [one.model.head for one in each]
    model = replace(whole.baseline, head=replace(gate, parts=(*gate.parts, *heads)))
    after = samples.outputs(model)
    task = model.task.settled(after.probabilities, labels)
    old = _with_mean_reach(whole.baseline.task, [one.baseline.task for one in each], shares)
    new = _with_mean_reach(task, [one.model.task for one in each], shares)
    helped = sum(one.verdict.word == "helped" for _, one in adapted)
    reasons = [
        f"Each of the target's {len(parts)} groups was adapted to and judged by itself. Adapting "
        f"earned its place in {len(adapted)}, and clearly helped in {helped}.",
        f"The model tells an item's group from its features, rightly for {placed:.0%} of them.",
    ]
    largest = max(adapted, key=lambda pair: pair[0].items)[1]
    verdict = replace(
        largest.verdict,
        word=_word(adapted),
        reasons=reasons,
        estimates=_estimates(each, shares, placed),
        signals=whole.verdict.signals | {"placed_in_own_group": placed},
    )
    assert whole.comparison
    outcome = replace(
        whole,
        baseline=replace(whole.baseline, task=old),
        adapted=replace(model, task=new),
        delivered="adapted",
        explanation=f"You get a model adapted to {len(adapted)} of the target's {len(parts)} "
        f"groups{', and the source-only model for the others' * (len(adapted) < len(parts))}.",
        verdict=verdict,
        comparison=replace(whole.comparison, adapted=after),
        evidence=largest.evidence,
        groups=largest.groups,
    )
    return _with_rows(outcome, [_row(part, one, one.verdict) for part, one in pairs])
