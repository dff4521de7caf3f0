"""A target with groups of its own, such as several sites: each is adapted to and judged by itself.

The model then needs no group column to predict, since a gate tells an item's group from its
features. Groups that look alike share the whole target's model, and only get their own estimates.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from acclimate.console import counted, say, silenced
from acclimate.data.domains import FROM_TARGET
from acclimate.data.labels import natural_order
from acclimate.models.learners.linear import fit_gate
from acclimate.pipeline.trial import Outcome, Trial, with_reach
from acclimate.selection.delivery import FEWEST_TARGET
from acclimate.selection.groups import ASSUMPTIONS, MOST_GROUPS, joint_name
from acclimate.selection.verdict import ROLES, Verdict
from acclimate.store.summary import Estimate, Groups, Role, TargetGroup

TOLD_APART = 0.75
"""Groups whose items the gate places less often than this are more nearly one domain."""


def by_target_group(whole: Outcome, trial: Trial) -> Outcome:
    """Add models or figures for each of the target's groups to the outcome for the `whole`."""
    if trial.domains.target_groups is None:
        return whole
    groups = pd.Series(trial.domains.target_groups)
    sizes = groups.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    large = sorted(sizes.index[sizes >= FEWEST_TARGET][:MOST_GROUPS], key=natural_order)
    small = sorted(sizes.index.difference(large), key=natural_order)
    members = [[name] for name in large] + [small] * bool(small)
    parts = [trial.within(np.flatnonzero(groups.isin(names))) for names in members]

    has_several = sum(len(names) == 1 for names in members) > 1
    if has_several and _may_adapt_apart(trial) and (found := _adapted_apart(whole, trial, parts)):
        whole, each = found
    else:
        each = [_judged_apart(whole, trial, part) for part in parts] if parts[1:] else [whole]
    rows = []
    for names, part, one in zip(members, parts, each, strict=True):
        best = one.evidence.best if one.delivered == "adapted" else None
        facts = {"items": len(part.positions), "estimates": one.verdict.estimates}
        rows.append(TargetGroup(name=joint_name(names), adapter=best and best.description, **facts))
    return replace(whole, groups=(whole.groups or Groups()).changed(target=rows))


def _may_adapt_apart(trial: Trial) -> bool:
    """Return whether each group may get a model of its own.

    Stated priors and labelled items are the whole target's, and a network is too slow to repeat.
    """
    recipe, domains, groups = trial.runner.recipe, trial.domains, trial.held_out_groups
    is_quick = bool(recipe.baseline) and len(recipe.stages) == 1 and not recipe.trains
    is_informed = domains.target_shares is not None or FROM_TARGET in domains.source.sample_domain
    return is_quick and not is_informed and not (groups and groups.have_one_class)


def _judged_apart(whole: Outcome, trial: Trial, part: Trial) -> Outcome:
    """Return the outcome for the whole target, with its models judged on one group alone."""
    assert whole.comparison
    old, new = whole.baseline, whole.adapted
    seen = replace(whole.comparison, baseline=part.outputs(old), adapted=part.outputs(new))
    seen = replace(seen, stated_shares=None, untrained=None)
    groups = trial.groups and replace(trial.groups, target=seen.baseline.target, count=1)
    return replace(whole, verdict=part.judge(seen, old, new, whole.evidence.best, groups))


def _adapted_apart(
    whole: Outcome, trial: Trial, parts: list[Trial]
) -> tuple[Outcome, list[Outcome]] | None:
    """Adapt to each part, and return the joint outcome and each part's.

    It is None if the parts look alike, or if adapting earns its place in none of them.
    """
    gate, placed = fit_gate([part.before.target for part in parts])
    if placed < TOLD_APART:
        return None
    say(f"Adapting to each of the target's {counted(len(parts), 'group')}.")
    with silenced():
        each = [part.gather_evidence(*part.adapt()) for part in parts]
    shares = np.array([len(part.positions) for part in parts]) / len(trial.positions)
    is_adapted = np.array([one.delivered == "adapted" for one in each])
    if not (count := is_adapted.sum()):
        return None

    words = pd.Series([one.verdict.word for one in each])[is_adapted]
    by_word = pd.Series(shares)[is_adapted].groupby(words).sum()
    reasons = [
        f"Each of the target's {len(parts)} groups was adapted to and judged by itself. Adapting "
        f"earned its place in {count}, and clearly helped in {sum(words == 'helped')}.",
        f"The model tells an item's group from its features, rightly for {placed:.0%} of them.",
    ]
    # The largest group that was adapted to speaks for them all, so the joint model is delivered.
    largest = each[np.argmax(shares * is_adapted)]
    verdict = replace(
        _averaged(largest.verdict, each, shares, placed),
        word=by_word.idxmax() if by_word.max() > by_word.sum() / 2 else "unsure",
        reasons=reasons,
        signals=whole.verdict.signals | {"placed_in_own_group": placed},
    )
    head = replace(gate, parts=(*gate.parts, *(one.model.head for one in each)))
    after = trial.outputs(model := replace(whole.baseline, head=head))
    others = ", and the source-only model for the others" if count < len(parts) else ""
    choice = f"You get a model adapted to {count} of the target's {len(parts)} groups{others}."
    joint = replace(
        whole,
        baseline=with_reach(whole.baseline, verdict, "baseline"),
        adapted=with_reach(trial.settled(model, after.probabilities), verdict, "adapted"),
        evidence=largest.evidence,
        verdict=verdict,
        choices={**whole.choices, "adapted": choice},
        groups=largest.groups,
        comparison=whole.comparison and replace(whole.comparison, adapted=after),
    )
    return joint, each


def _mean(estimates: list[Estimate], shares: np.ndarray, narrowing: float) -> Estimate:
    name = "accuracy" if np.isnan(estimates[0].error) else "error"
    middle = shares @ [getattr(one, name) for one in estimates]
    ends = middle + narrowing * (shares @ [one.interval for one in estimates] - middle)
    return Estimate(**{name: middle}, interval=tuple(ends))


def _averaged(verdict: Verdict, each: list[Outcome], shares: np.ndarray, placed: float) -> Verdict:
    """Return the verdict with the groups' mean estimates, and mean reaches for a number.

    An item that the gate misplaces is counted as if it had not been adapted to. The luck of new
    groups partly evens out, but a shift unlike any held-out one may be common to them all.
    """
    narrowing = 1.0
    if all(one.verdict.assumptions == ASSUMPTIONS for one in each):
        shared = 1 / len(each[0].groups.held_out) if each[0].groups else 1
        narrowing = np.sqrt((shares @ shares + shared) / (1 + shared))
    before = [one.verdict.estimates["baseline"] for one in each]
    after = [one.estimate for one in each]
    mixed = np.concatenate([placed * shares, (1 - placed) * shares])
    means = _mean(before, shares, narrowing), _mean(after + before, mixed, narrowing)
    reaches: dict[Role, float] = {}
    if verdict.reaches:
        reaches["baseline"] = float(shares @ [one.verdict.reaches["baseline"] for one in each])
        reaches["adapted"] = float(shares @ [one.verdict.reaches[one.delivered] for one in each])
    return replace(verdict, estimates=dict(zip(ROLES, means, strict=True)), reaches=reaches)
