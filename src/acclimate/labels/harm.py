"""Whether labels show a batch to cost more than the user tolerates, for any loss from 0 to 1.

Harm is a mean loss more than the tolerance above the one that the run states. Each labelled batch
starts a test, which later batches of its shift carry on. The tests share one chance of LEVEL that
any ever confirms harm falsely, however long the history and however often a batch is scored. A
test that confirms harm hands its share on, as in Wiens' fallback procedure.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy.special import betaincinv

from acclimate.labels.intervals import LEVEL, Interval, mean_interval, stream_bound

Harm = Literal["confirmed", "ruled_out", "unknown"]
POOLED = 10
"""The most batches whose labels count together."""
PLANNED_LOOK, PLANNED_SHARE = 100, 0.7
"""Two sheets. An exact test at a count that is fixed in advance is sharper than one for any."""


def _share(number: int) -> float:
    """These add up to 1 over the numbers from 0, and fall slowly after the first."""
    return 2.5 / ((number + 4) * (number + 5)) if number else 0.5


def _least_mean(values: np.ndarray, level: float) -> float:
    if not np.isin(values, (0, 1)).all():
        return stream_bound(values, level)
    bound = stream_bound(values, level * (1 - PLANNED_SHARE))
    if len(values) < PLANNED_LOOK or not (ones := values[:PLANNED_LOOK].sum()):
        return bound
    return max(bound, float(betaincinv(ones, PLANNED_LOOK + 1 - ones, level * PLANNED_SHARE)))


def _exceeds(losses: np.ndarray, stated: Interval, tolerance: float, level: float) -> bool:
    """The doubt about the stated loss and about this one add as variances (Newcombe 1998)."""
    mean = float(losses.mean())
    if mean - stated.estimate <= tolerance:
        return False
    doubt = np.hypot(max(0, mean - _least_mean(losses, level)), stated.high - stated.estimate)
    return bool(mean - stated.estimate - doubt > tolerance)


def judge_harm(
    batches: Sequence[np.ndarray],
    count: int,
    tests: Sequence[int],
    stated: Interval,
    tolerance: float,
) -> Harm:
    """For the last of `batches`, which has `count` items in all.

    They are one shift's latest labelled batches, each as the losses of its labelled items in
    random order. `tests` has the number of the test that each started.
    """
    own, limit = batches[-1], stated.estimate + tolerance
    if own.mean() > limit:
        is_shown = any(
            _exceeds(np.concatenate(batches[first:]), stated, tolerance, LEVEL * _share(number))
            for first, number in enumerate(tests)
        )
        return "confirmed" if is_shown else "unknown"
    # Either the rest of this very batch cannot make up the difference, or its shift is harmless.
    most = mean_interval(np.ones(count), np.arange(len(own)), own, level=2 * LEVEL).high
    losses = np.concatenate(batches)
    is_harmless = max(losses.mean(), 1 - _least_mean(1 - losses, LEVEL)) <= limit
    return "ruled_out" if most <= limit or len(own) == count or is_harmless else "unknown"
