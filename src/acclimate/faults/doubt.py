"""What may still be claimed, without labels, about a target whose feed looks broken."""

from collections.abc import Sequence

import numpy as np

from acclimate.runs.summary import DataFault, Estimate, Role, Summary, Word

UNJUDGED = (
    "The target's feed looks broken, so the checks that use no labels cannot be trusted. Mend the "
    "feed, or measure the model with an audit."
)


def _open_ended(estimate: Estimate, label_range: float) -> Estimate:
    """Return an estimate that allows for any harm. Its figure is only the interval's middle."""
    low, high = estimate.interval
    if np.isnan(estimate.error):
        return Estimate(accuracy=high / 2, interval=(0, high))
    high = max(high, label_range)
    return Estimate(error=(low + high) / 2, interval=(low, high))


def doubted_word(word: Word, faults: Sequence[DataFault]) -> Word:
    return "unsure" if faults and word == "helped" else word


def doubted_estimate(
    estimate: Estimate, faults: Sequence[DataFault], label_range: float, is_users: bool = False
) -> Estimate:
    """A column that acclimate left out cannot harm its model, but it can harm the user's."""
    is_exposed = any(is_users or not fault.left_out for fault in faults)
    return _open_ended(estimate, label_range) if is_exposed else estimate


def with_faults(summary: Summary, faults: list[DataFault]) -> Summary:
    """Return the summary with its target's faults, and with no claim that they undermine."""
    summary = summary.changed(data_faults=faults)
    if not faults or summary.cross_validated:
        return summary
    labels = list((summary.source_labels or {"": 0}).values())

    def doubted(estimates: dict[Role, Estimate]) -> dict[Role, Estimate]:
        users = "baseline" if summary.own_estimator else None
        return {
            role: doubted_estimate(one, faults, np.ptp(labels), role == users)
            for role, one in estimates.items()
        }

    estimates, word = doubted(summary.estimates), doubted_word(summary.verdict, faults)
    if estimates == summary.estimates and word == summary.verdict:
        return summary
    if groups := summary.groups:
        each = [group.changed(estimates=doubted(group.estimates)) for group in groups.target]
        groups = groups.changed(target=each)
    return summary.changed(
        verdict=word,
        reasons=[UNJUDGED],
        estimates=estimates,
        groups=groups,
        **estimates[summary.runnable].stated,
    )
