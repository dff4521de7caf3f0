"""The verdict on a model of a number."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from acclimate.adapters.base import Adapter, Diagnosis
from acclimate.adapters.registry import REGRESSION_ADAPTERS
from acclimate.adapters.regression.scaling import MOST_DOUBT
from acclimate.learners.base import CrossFit
from acclimate.runs.summary import Word
from acclimate.runtime.wording import amount
from acclimate.selection.delivery import Candidate, Checks, Validation, failure
from acclimate.selection.outputs import Comparison, HeldOut
from acclimate.selection.regression.diagnosis import diagnose, misleading, unfamiliar_moves
from acclimate.selection.regression.estimate import Errors
from acclimate.selection.regression.validation import simulate_shifts, validate
from acclimate.selection.selector import Judged, Selector
from acclimate.selection.verdict import FEWEST_ITEMS, NO_TARGET, Verdict
from acclimate.tasks.base import Task
from acclimate.tasks.regression.task import as_regression

ASSUMPTIONS = (
    "These are estimates made without any target labels. The error and the intervals are the "
    "source's, weighted towards the target and widened for the shift. If the label has moved "
    "while the features have not, as prices do, only labels can show it."
)


def _decide(signals: dict[str, float], is_centred: bool, error: float) -> tuple[Word, list[str]]:
    """`error` is the adapted model's. Two models cannot both be near the truth if they are further
    from each other than that, and the simulations have said which one the shift misleads."""
    reasons = [f"Adapting moves the predictions by {amount(signals['change'])} on average."]
    if signals["doubt"] >= MOST_DOUBT:
        reasons.append(
            "The target has moved in ways that the source never varies in, as after a change of "
            "instrument. Such moves mislead the source-only model by about "
            f"{signals['doubt']:.1f} standard deviations of the label."
        )
    if is_centred:
        reasons.append("Adapting assumes that the label's mean is about the same in both domains.")
    if is_centred and signals["change"] > error and signals["target_items"] >= FEWEST_ITEMS:
        return "helped", reasons
    return "unsure", [*reasons, "Only labels can tell which of the two is nearer the truth."]


class RegressionSelector(Selector):
    adapters = REGRESSION_ADAPTERS

    def examine(self, fit: CrossFit) -> tuple[Diagnosis, Callable[[Adapter], Validation]]:
        moves = unfamiliar_moves(fit.data, fit.head)
        diagnosis = diagnose(fit, moves)
        is_moved = diagnosis.doubt >= MOST_DOUBT
        scenarios = cache(lambda: simulate_shifts(fit, moves if is_moved else None))
        return diagnosis, lambda adapter: validate(adapter, scenarios())

    def judge(
        self,
        comparison: Comparison,
        tasks: tuple[Task, Task],
        fit: CrossFit | None,
        candidate: Candidate | None,
    ) -> Judged:
        assert fit, "a number is learnt only by the stages that leave their fit"
        task, data = as_regression(tasks[0]), fit.data
        doubt = misleading(data, fit.head, unfamiliar_moves(data, fit.head))
        is_moved = doubt >= MOST_DOUBT
        is_centred = is_moved and candidate is not None and not failure(candidate)
        carried = Errors.under_shift(task, comparison.held_out, data, data.source[fit.held])
        misled = replace(carried, bias=doubt * is_moved)
        errors = {"baseline": misled, "adapted": carried if is_centred else misled}

        scores = {role: getattr(comparison, role).probabilities for role in errors}
        estimates = {role: own.estimate(scores[role]) for role, own in errors.items()}
        before, after = map(task.numbers, scores.values())
        signals = {
            "change": float(np.abs(after - before).mean()),
            "doubt": doubt,
            "shift": float(data.shift.size),
            "outside": data.shift.outside,
            "widening": float(carried.widening),
            "target_items": len(before),
        }
        word, reasons = _decide(signals, is_centred, estimates["adapted"].error)
        verdict = Verdict(word, reasons, estimates, signals, Checks(word))
        return Judged(verdict, *(replace(task, reach=own.reach()) for own in errors.values()))

    def without_target(self, task: Task, held_out: HeldOut) -> Judged:
        errors = Errors(as_regression(task), held_out)
        estimates = dict.fromkeys(("baseline", "adapted"), errors.estimate(held_out.probabilities))
        task = replace(errors.task, reach=errors.reach())
        return Judged(Verdict("unsure", [NO_TARGET], estimates, {}), task, task)
