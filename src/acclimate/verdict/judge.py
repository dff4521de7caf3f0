"""The verdict: whether adapting helped, why we think so, and how accurate each model is."""

from dataclasses import dataclass
from typing import Literal

from acclimate.verdict.evidence import Evidence

Word = Literal["helped", "hurt", "unsure"]


@dataclass(frozen=True)
class Estimate:
    accuracy: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class Verdict:
    word: Word
    reasons: list[str]
    estimates: dict[str, Estimate]
    """For "baseline" and "adapted"."""
    signals: dict[str, float]


ASSUMPTIONS = (
    "These are estimates made without any target labels. They assume that the target has the "
    "source's classes and no others, and that items which look alike share a class. A model "
    "that confuses two classes consistently can fool them."
)


def without_target(accuracy: float, count: int) -> Verdict:
    estimate = Estimate(accuracy, (0, 1))
    return Verdict("unsure", ["No target."], {"baseline": estimate, "adapted": estimate}, {})


def judge(evidence: Evidence, adapted: bool, collapse: str | None) -> Verdict:
    return without_target(evidence.agreement, 1)
