"""What each task makes of the user's labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from acclimate.labelling import learning, measuring
from acclimate.labelling.learning import LabelledItems
from acclimate.labelling.plan import Plan
from acclimate.labelling.regression import auditing, correcting
from acclimate.runs.run import Run
from acclimate.runs.summary import Audit, Summary
from acclimate.saved.loaded_run import LoadedRun


@dataclass(frozen=True)
class Labelling:
    measure: Callable[[Plan, np.ndarray, np.ndarray], Audit]
    learnt: Callable[[LoadedRun, LabelledItems], tuple[LoadedRun, str | None]]
    recalibrate: Callable[[Run, Summary, Plan, np.ndarray, np.ndarray], Summary] = (
        lambda _run, summary, *_: summary
    )
    """Changes the audited run's own answers."""


_BY_TASK = {
    "classification": Labelling(measuring.measure, learning.learnt),
    "regression": Labelling(auditing.measure, correcting.learnt, auditing.recalibrate),
}


def labelling_of(summary: Summary) -> Labelling:
    return _BY_TASK[summary.task]
