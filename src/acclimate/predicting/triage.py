"""`predict --max-error`: a threshold from the run's audit if it has one, else from its estimate."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from acclimate.data.sheets import OTHER
from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.labelling.measuring import FEWEST_LABELS
from acclimate.labelling.plan import plan_of
from acclimate.runs.run import Run, Which
from acclimate.runtime.progress import say
from acclimate.runtime.shell import command
from acclimate.saved.labels import LabelRecord
from acclimate.tasks.classification import triage

ROUNDING = 1e-6
"""A run's confidences are saved with six digits."""


@dataclass(frozen=True)
class Triage:
    threshold: float | None
    """The least confidence that is accepted. None if nothing is."""
    is_bound: bool
    """Whether an audit bounds the errors. If not, their rate is an estimate."""
    note: str

    def actions(self, predictions: pd.DataFrame) -> np.ndarray:
        least = np.inf if self.threshold is None else self.threshold - ROUNDING
        return np.where(_confidence(predictions) >= least, "accept", "review")


def check_max_error(max_error: float | None) -> None:
    if max_error is not None and not 0 < max_error < 1:
        raise AcclimateError(
            f"--max-error is a share between 0 and 1, such as 0.05 for 5%, not {max_error:g}."
        )


def _confidence(predictions: pd.DataFrame) -> np.ndarray:
    return np.where(predictions["label"] == OTHER, triage.NEVER, predictions["confidence"])


def _audit(run: Run, own: pd.DataFrame) -> tuple[np.ndarray, triage.Sample]:
    """The positions of the items that the audit speaks for, and its sample of them."""
    labels = LabelRecord(run).target
    plan = plan_of(run, labels)
    drawn, truth = plan.labelled(labels)
    wrong = own["label"].to_numpy(object)[plan.positions[drawn]] != truth
    return plan.positions, triage.Sample(plan.strata, drawn, wrong)


def _estimated(run: Run, threshold: float | None, max_error: float, can_audit: bool) -> Triage:
    rate = f"{100 * max_error:g}%"
    note = f"The accepted predictions are estimated to hold at most {rate} errors."
    if threshold is None:
        note = f"No prediction seems sure enough for at most {rate} errors."
    note += " That is an estimate, made without target labels, and can be far off."
    if can_audit:
        size = 5 * triage.fewest_labels(max_error)
        note += f" For a statistical bound: {command('audit', run.folder, '--size', size)}"
    return Triage(threshold, False, note)


def _bounded(run: Run, threshold: float | None, max_error: float, labelled: int) -> Triage:
    rate, fewest = f"{100 * max_error:g}%", triage.fewest_labels(max_error)
    note = (
        f"By your {labelled:,} audit labels, at most {rate} of the accepted predictions are wrong, "
        f"with {triage.CONFIDENCE:.0%} confidence. That holds for data like the run's target."
    )
    if threshold is None:
        more = command("audit", run.folder, "--size", max(2 * labelled, 5 * fewest))
        note = (
            f"Your {labelled:,} audit labels cannot bound the errors of any group of predictions "
            f"by {rate}, so all are for review. That takes at least {fewest} labels in the group, "
            f"and more for each mistake among them. Raise --max-error, or label more: {more}"
        )
    return Triage(threshold, True, note)


def triage_for(run: Run, which: Which, max_error: float, predictions: pd.DataFrame) -> Triage:
    """The threshold comes from the run's target, so an item's action never depends on its batch.

    A run without a target has only the confidences of the new `predictions` to go by.
    """
    summary = run.summary()
    role, has_target = (
        summary.delivered if which == "delivered" else which,
        summary.counts.target > 0,
    )
    if role == "baseline" and summary.own_model:
        raise AcclimateError(
            f"The baseline's predictions in {run.folder} are your own model's, so --max-error has "
            "nothing to go by for --model baseline."
        )
    own = read_predictions(run / f"{role}_predictions.csv") if has_target else predictions
    # An audit leaves these estimates as they were, which the bound relies on.
    accuracy = summary.estimates[role].accuracy if has_target else None
    confidence, chances = (
        _confidence(own),
        triage.error_chances(own["confidence"].to_numpy(), accuracy),
    )
    if not summary.audit or summary.audit.labelled < FEWEST_LABELS:
        threshold = triage.estimated_threshold(confidence, chances, max_error)
        return _estimated(run, threshold, max_error, has_target)
    kept, sample = _audit(run, own)
    threshold = triage.bounded_threshold(confidence[kept], chances[kept], sample, max_error)
    return _bounded(run, threshold, max_error, len(sample.positions))


def with_actions(
    parts: Iterable[pd.DataFrame], run: Run, which: Which, max_error: float
) -> Iterator[pd.DataFrame]:
    check_max_error(max_error)
    if not run.summary().counts.target:
        parts = [pd.concat(parts, ignore_index=True)]
    found = None
    for table in parts:
        if found is None:
            found = triage_for(run, which, max_error, table)
            say(found.note)
        table.insert(3, "action", found.actions(table))
        table.attrs["triage"] = asdict(found)
        yield table
