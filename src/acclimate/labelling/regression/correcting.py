"""Correcting a run's model of a number with the user's labels, and measuring it without them."""

from dataclasses import replace
from typing import Any

import numpy as np

from acclimate.heads.base import Head
from acclimate.heads.blend import Blend
from acclimate.heads.residual import ResidualHead
from acclimate.labelling.candidates import other_candidates
from acclimate.labelling.intervals import Interval, gain_word
from acclimate.labelling.learning import LabelledItems, measuring, with_model
from acclimate.labelling.regression.intervals import described, error_estimate, fall, largest_error
from acclimate.learners.regression.correction import MOST_LABELS, fit_correction
from acclimate.models.formats import Columns
from acclimate.runs.summary import Role
from acclimate.runtime.wording import counted
from acclimate.saved.loaded_run import LoadedRun
from acclimate.selection.delivery import Evidence, deliver
from acclimate.tasks.regression.conformal import fewest_to_calibrate
from acclimate.tasks.regression.task import as_regression


def _start(loaded: LoadedRun) -> Head:
    """The delivered head. The other candidates stand by with no weight, which labels may give."""
    head, owners = loaded.model.head, loaded.stored.source.owners
    if isinstance(head, ResidualHead) or owners[loaded.delivered] != "baseline":
        return head
    others = [one for one in loaded.models.values() if one is not loaded.model]
    others += other_candidates(loaded).values()
    return Blend((1.0, *[0.0] * len(others)), parts=(head, *(one.head for one in others)))


def _compared(count: int, gain: Interval, own: str, other: str) -> str:
    return (
        f"Cross-validated on {count:,} labels, the {own} model's mean absolute error is "
        f"{described(gain)} than {other} model's."
    )


def _measured(loaded: LoadedRun, tested: LabelledItems, scores: np.ndarray, own: str) -> LoadedRun:
    """`scores` are the delivered model's for the items, each made without its label."""
    summary, truth = loaded.summary, tested.labels.astype(float)
    by_name = {
        name: scores if name == loaded.delivered else model.on_features(tested.features[name])
        for name, model in loaded.models.items()
    }
    sizes: dict[Role, np.ndarray] = {
        role: np.abs(loaded.models[name].task.labels(by_name[name]) - truth)
        for role, name in summary.models.items()
    }
    largest = largest_error(loaded.models["baseline"].task, loaded.stored, *sizes.values())
    estimate = error_estimate(sizes[summary.delivered], largest)
    if tested.own is not None:
        theirs = np.abs(tested.own["label"].to_numpy(float) - truth)
        sizes, own = {"baseline": theirs, "adapted": sizes[summary.delivered]}, "delivered"
    gain = fall(sizes["baseline"], sizes["adapted"])
    other = summary.baseline_title if tested.own is None else "your"
    fields: dict[str, Any] = estimate.stated | {
        "verdict": gain_word(gain),
        "reasons": [_compared(len(truth), gain, own, other)],
        "estimates": {
            role: error_estimate(one, max(largest, one.max())) for role, one in sizes.items()
        },
        "cross_validated": len(truth),
    }
    models = loaded.models
    if len(truth) >= fewest_to_calibrate(summary.level):
        models = {
            name: replace(one, task=as_regression(one.task).calibrated(by_name[name], truth))
            for name, one in models.items()
        }
    fields["on_labels"] = as_regression(models[loaded.delivered].task).against(scores, truth)
    return replace(loaded, models=models, summary=summary.changed(**fields))


def learnt(loaded: LoadedRun, items: LabelledItems) -> tuple[LoadedRun, str | None]:
    """As `learning.learnt`."""
    items = items.select(np.random.default_rng(0).permutation(len(items.labels))[:MOST_LABELS])
    (items, assumptions), name, model = measuring(items), loaded.delivered, loaded.model
    task, truth = as_regression(model.task.extended(items.labels)), items.labels.astype(float)
    correction = fit_correction(
        _start(loaded),
        items.features[name],
        task.transform.scores(truth),
        loaded.stored.target.features[name],
        (model.encoder.columns or Columns()).measured(model.encoder.width),
    )
    yours, tested = f"your {counted(len(truth), 'label')}", np.flatnonzero(items.weights)
    updated = with_model(loaded, replace(model, head=correction.head, task=task), name)
    earlier = loaded.summary
    summary = updated.summary.changed(
        delivered="adapted",
        choice=f"You get the updated model: the run's own, corrected by {yours}.",
        verdict="unsure",
        reasons=[f"The figures are the earlier run's: {yours} are too few to measure by."],
        estimates=earlier.estimates | {"adapted": earlier.estimates[earlier.delivered]},
    )
    if not len(tested):
        return replace(updated, summary=summary), name

    test, after = items.select(tested), correction.held_out[tested]
    before = model.on_features(test.features[name])
    gain = fall(*(np.abs(task.labels(one) - truth[tested]) for one in (before, after)))
    delivery = deliver(Evidence(by_labels=gain_word(gain), needs_proof=gain.estimate < 0))
    reason, is_news = _compared(len(tested), gain, "updated", "the earlier"), name != "baseline"
    if delivery.role == "baseline":
        choice = f"You keep the earlier model, because {delivery.reason}."
        kept = replace(loaded, summary=loaded.summary.changed(choice=choice))
        result, owner, is_news = _measured(kept, test, before, "adapted"), None, True
    else:
        result, owner = _measured(replace(updated, summary=summary), test, after, "updated"), name
    reasons = [*result.summary.reasons, *[reason] * is_news]
    summary = result.summary.changed(reasons=reasons, assumptions=assumptions)
    return replace(result, summary=summary), owner
