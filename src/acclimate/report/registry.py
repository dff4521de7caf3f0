"""Each task's words for its results."""

from typing import Protocol

from acclimate.report import headline as of_classes
from acclimate.report.headline import Headline
from acclimate.report.regression import headline as of_numbers
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary


class Wording(Protocol):
    def headline(self, run: Run, summary: Summary) -> Headline: ...


_WORDINGS: dict[str, Wording] = {"classification": of_classes, "regression": of_numbers}


def wording_of(summary: Summary) -> Wording:
    return _WORDINGS[summary.task]
