"""The verdict: whether adapting helped, why we think so, and how accurate each model is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from acclimate.stages.solved.committee import NEGLIGIBLE_DRIFT
from acclimate.verdict.estimate import Calibration, Estimate
from acclimate.verdict.evidence import Evidence
from acclimate.verdict.signals import measure

Word = Literal["helped", "hurt", "unsure"]
Signals = Mapping[str, float]

ASSUMPTIONS = (
    "These are estimates made without any target labels. They assume that the target has no "
    "classes beyond the source's, and that items which look alike share a class. A model that "
    "consistently swaps two classes can fool them."
)
FEWEST_ITEMS = 30
NEGLIGIBLE_CHANGE = 0.02
HALVED, NARROWED, CLEAR_LOSS = 0.5, 0.85, 0.1


@dataclass(frozen=True)
class Verdict:
    word: Word
    reasons: list[str]
    estimates: dict[str, Estimate]
    """For "baseline" and "adapted"."""
    signals: dict[str, float]


@dataclass(frozen=True)
class Rule:
    """Any one signal can be gamed by a bad model, so `helped` needs all of them."""

    least_support: float = 0.75
    tidiness: float = 0.04
    """The gain in coherence that each changed prediction must bring."""
    lost_support: float = 0.025

    def decide(self, signals: Signals, shares_stated: bool) -> tuple[Word, list[str]]:
        def both(name: str) -> tuple[float, float]:
            return signals[f"baseline_{name}"], signals[f"adapted_{name}"]

        changed, coherence, support = signals["changed"], both("coherence"), both("support")
        reasons = [f"Adapting changed {changed:.0%} of the target's predictions."]
        if signals["drift"] < NEGLIGIBLE_DRIFT:
            reasons.append(
                "Source and target look much alike, apart from any change in class shares."
            )
        if changed < NEGLIGIBLE_CHANGE:
            return "unsure", [*reasons, "That is too few for either model to be noticeably better."]

        variety = both("variety")
        if variety[1] < HALVED * variety[0] and not shares_stated:
            return "hurt", [
                *reasons,
                f"The predictions crowded into about {variety[1]:.1f} classes, from "
                f"{variety[0]:.1f} "
                "before. That usually means some classes swallowed others.",
            ]
        tidier = coherence[1] - coherence[0]
        trend = "more" if tidier > 0.01 else "less" if tidier < -0.01 else "about as"
        reasons += [
            f"Target items that look alike get the same label {trend} often: a score of "
            f"{coherence[1]:.0%}, against {coherence[0]:.0%} before.",
            f"A panel of simple classifiers, each adapted in its own way, agrees "
            f"{signals['committee_agreement']:.0%} of the time.",
        ]
        if support[1] < 1:  # Otherwise the new predictions are the panel's own, and prove nothing.
            reasons.append(
                f"It backs {support[1]:.0%} of the new predictions and {support[0]:.0%} of the old."
            )
        lost = support[0] - support[1]
        # A network that has outgrown the panel loses its support too, so that alone is not enough.
        suspect = shares_stated or tidier < 0 or variety[1] < NARROWED * variety[0]
        if (lost > CLEAR_LOSS and suspect) or (tidier < -CLEAR_LOSS / 2 and lost > 0):
            return "hurt", reasons + ["Check the class shares you stated."] * shares_stated
        backed = min(support[1], signals["committee_agreement"]) >= self.least_support
        if backed and lost < self.lost_support and tidier >= max(0.01, self.tidiness * changed):
            return "helped", reasons
        return "unsure", [*reasons, "These signs are too weak, or too mixed, to tell."]


def judge(evidence: Evidence, adapts: bool, collapse: str | None) -> Verdict:
    signals, items = measure(evidence), len(evidence.committee)
    word: Word = "unsure"
    if collapse:
        word, reasons = "hurt", [collapse]
    elif not adapts:
        reasons = ["This recipe never reads the target, so it is its own source-only model."]
    elif items < FEWEST_ITEMS:
        reasons = [f"{items} target items are too few to judge by."]
    else:
        word, reasons = Rule().decide(signals, evidence.stated_shares is not None)
    estimates = {
        model: Calibration().estimate(signals, model, items) for model in ("baseline", "adapted")
    }
    return Verdict(word, reasons, estimates, signals)


def without_target(accuracy: float, count: int) -> Verdict:
    from scipy.stats import binomtest  # Slow to import, and runs with a target do without it.

    interval = binomtest(round(accuracy * count), count).proportion_ci()
    estimate = Estimate(accuracy, (float(interval.low), float(interval.high)))
    reasons = ["There is no target, so nothing was adapted."]
    return Verdict("unsure", reasons, {"baseline": estimate, "adapted": estimate}, {})
