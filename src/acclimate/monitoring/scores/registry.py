"""Each task's score."""

from acclimate.monitoring.scores.accuracy import Accuracy
from acclimate.monitoring.scores.base import Score
from acclimate.monitoring.scores.error import Error
from acclimate.saved.loaded_run import LoadedRun

_SCORES: dict[str, type[Score]] = {"classification": Accuracy, "regression": Error}


def score_of(loaded: LoadedRun) -> Score:
    return _SCORES[loaded.summary.task](loaded)
