"""Each task's words for its results."""

from typing import Any, Protocol

from acclimate.report import headline as of_classes
from acclimate.report.headline import Figure, Headline
from acclimate.report.regression import headline as of_numbers
from acclimate.runs.run import Run
from acclimate.runs.summary import Audit, Summary


class Wording(Protocol):
    SCORE: str

    def headline(self, run: Run, summary: Summary) -> Headline: ...

    def audit_lines(self, summary: Summary, audit: Audit) -> list[str]: ...

    def batch_figures(self, entry: dict[str, Any]) -> list[Figure]: ...


_WORDINGS: dict[str, Wording] = {"classification": of_classes, "regression": of_numbers}


def wording_of(summary: Summary) -> Wording:
    return _WORDINGS[summary.task]
