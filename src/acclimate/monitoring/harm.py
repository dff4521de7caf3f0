"""Whether labels show a batch to cost more than the user tolerates, for any loss from 0 to 1.

Harm is a mean loss more than the tolerance above the one that the run states. The chance of ever
confirming it falsely is LEVEL for a whole history, however long, and however often a batch is
scored. That chance is shared out in advance: among the shifts in the order in which they were first
labelled, and within a shift among the batches at which a harm may have begun.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from acclimate.labelling.confidence import mean_interval, stream_bound
from acclimate.labelling.intervals import LEVEL, Interval

Harm = Literal["confirmed", "ruled_out", "unknown"]
TOLERANCE = 0.05
FIRST_BATCH = 0.7
"""Of a shift's share. A harm that comes with a shift is there from its first batch."""
POOLED = 10
"""The most batches whose labels count together."""


def _share(number: int) -> float:
    """These add up to 1 over the numbers from 0."""
    return 1 / ((number + 1) * (number + 2))


def _exceeds(losses: np.ndarray, stated: Interval, tolerance: float, level: float) -> bool:
    """The doubt about the stated loss and about this one add as variances (Newcombe 1998)."""
    mean = float(losses.mean())
    if mean - stated.estimate <= tolerance:
        return False
    doubt = np.hypot(max(0, mean - stream_bound(losses, level)), stated.high - stated.estimate)
    return bool(mean - stated.estimate - doubt > tolerance)


def judge_harm(
    batches: Sequence[np.ndarray],
    count: int,
    place: tuple[int, int],
    stated: Interval,
    tolerance: float,
) -> Harm:
    """For the last of `batches`, which has `count` items in all.

    They are one shift's latest labelled batches, each as the losses of its labelled items in
    random order. `place` is the number of that shift, and of the last batch in it, from 0.
    """
    own, limit, (shift, number) = batches[-1], stated.estimate + tolerance, place
    if own.mean() > limit:
        for pooled in range(1, len(batches) + 1):
            first = number + 1 - pooled
            share = _share(shift) * (
                (1 - FIRST_BATCH) * _share(first - 1) if first else FIRST_BATCH
            )
            if _exceeds(np.concatenate(batches[-pooled:]), stated, tolerance, LEVEL * share):
                return "confirmed"
        return "unknown"
    # Either the rest of this very batch cannot make up the difference, or its shift is harmless.
    most = mean_interval(np.ones(count), np.arange(len(own)), own, level=2 * LEVEL).high
    losses = np.concatenate(batches)
    is_harmless = max(losses.mean(), 1 - stream_bound(1 - losses, LEVEL)) <= limit
    return "ruled_out" if len(own) == count or most <= limit or is_harmless else "unknown"
