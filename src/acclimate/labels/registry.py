"""What each task makes of the user's labels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from acclimate.labels import measuring
from acclimate.labels import measuring as auditing
from acclimate.labels.sampling import Plan
from acclimate.pipeline import learning
from acclimate.pipeline import learning as correcting
from acclimate.pipeline.learning import LabelledItems
from acclimate.store.features import LoadedRun
from acclimate.store.run import Run
from acclimate.store.summary import Audit, Summary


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
    "regression": Labelling(
        auditing.regression_measure, correcting.regression_learnt, auditing.recalibrate
    ),
}


def labelling_of(summary: Summary) -> Labelling:
    return _BY_TASK[summary.task]
