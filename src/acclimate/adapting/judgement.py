"""The fields of the summary that describe the models."""

from typing import Any

from acclimate.adapting import unknowns
from acclimate.adapting.outcome import Outcome
from acclimate.data.domains import Domains
from acclimate.data.sheets import OTHER
from acclimate.labelling.by_metric import described, held_out_findings
from acclimate.runs.summary import BY_ACCURACY
from acclimate.selection.delivery import Candidate
from acclimate.selection.regression import selector
from acclimate.selection.regression.estimate import absolute_errors
from acclimate.selection.verdict import ASSUMPTIONS
from acclimate.tasks.regression.conformal import fewest_to_calibrate
from acclimate.tasks.regression.evaluation import quartiles
from acclimate.tasks.regression.task import Regression, as_regression


def source_findings(outcome: Outcome, domains: Domains) -> dict[str, Any] | None:
    """The source-only model's scores on held-out items, where they say more than its accuracy."""
    if isinstance(task := outcome.baseline.task, Regression):
        held_out = outcome.held_out.probabilities, outcome.held_out.labels
        return task.calibrated(*held_out).against(*held_out)
    decision = outcome.baseline.decision
    return held_out_findings(decision, outcome.held_out, domains.classes, domains.source_priors)


def _of_classes(outcome: Outcome, domains: Domains) -> dict[str, Any]:
    classes, priors = outcome.model.classes, domains.source_priors
    found = source_findings(outcome, domains)
    return {
        "assumptions": unknowns.ASSUMPTIONS if OTHER in classes else ASSUMPTIONS,
        "source_accuracy": outcome.held_out.accuracy,
        "classes": list(classes),
        "source_shares": priors.tolist() + [0.0] * (len(classes) - len(priors)),
        "decision": described(outcome.model.decision, domains.classes, found),
    }


def _of_numbers(outcome: Outcome, domains: Domains) -> dict[str, Any]:
    task = as_regression(outcome.model.task)
    count, needed = len(outcome.held_out.labels), fewest_to_calibrate(task.level)
    doubt = (
        f"The source's {count:,} held-out items are too few to calibrate intervals at a level of "
        f"{task.level:g}, which takes {needed:,}. They are widened, and assume normal errors."
    )
    return {
        "reasons": outcome.verdict.reasons + [doubt] * (count < needed),
        "assumptions": selector.ASSUMPTIONS,
        "source_error": absolute_errors(task, outcome.held_out).mean(),
        "source_labels": quartiles(domains.source.labels),
        "level": task.level,
        "decision": BY_ACCURACY.changed(metric=task.metric),
    }


_BY_TASK = {"classification": _of_classes, "regression": _of_numbers}


def _gains(candidate: Candidate) -> dict[str, float]:
    simulated = dict(candidate.validation.gains) if candidate.validation else {}
    return simulated | ({"groups": candidate.on_groups.mean} if candidate.on_groups else {})


def judgement(outcome: Outcome, domains: Domains, names: dict[str, str]) -> dict[str, Any]:
    verdict, task = outcome.verdict, outcome.model.task
    estimate = verdict.estimates[outcome.delivered]
    of_task = _BY_TASK[task.name](outcome, domains)
    return of_task | {
        "assumptions": verdict.assumptions or of_task["assumptions"],
        "groups": outcome.groups,
        "contrastive": outcome.contrastive,
        "task": task.name,
        "verdict": verdict.word,
        **estimate.stated,
        "reasons": of_task.get("reasons", verdict.reasons),
        "delivered": outcome.delivered,
        "own_estimator": own.name if (own := outcome.own) else None,
        "choice": outcome.explanation,
        "rehearsal": {
            one.description: gains for one in outcome.evidence.candidates if (gains := _gains(one))
        },
        "models": names,
        "estimates": {name: verdict.estimates[name] for name in names},
        "signals": verdict.signals,
        "unknown_share": outcome.unknown_share,
    }
