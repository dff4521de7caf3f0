"""The verdict on the user's network and its adapted copy, with no held-out labels to go by.

The source is either missing or what the network was trained on. So both are scored against the
chances of the refined labels, and benchmarks/networks.py shows how far off that is.
"""

import numpy as np

from acclimate.selection.delivery import Evidence
from acclimate.selection.verdict import ROLES, Verdict, changed_reason
from acclimate.store.summary import Estimate

OPTIMISM, REACH = 0.15, 0.35
"""How far the chances overstate an accuracy, and how far the estimate may then be off."""
CHANCES = {True: 0.8, False: 0.5}
"""That adapting helped, by whether refined labels were taught and nothing speaks against them."""
NOTABLE_LOSS = 0.05
ROUGH = (
    "So these figures are rough estimates, based on the confidence of the pseudo-labels. They "
    "assume that the target has only the network's classes. To measure the accuracy, label some "
    "target items."
)
LACKING = {
    False: "There is no source, so acclimate cannot measure your network's original accuracy, or "
    "check whether the target differs from its training data.",
    True: "Your network may have been trained on the source, so its score there may be too high.",
}


def judge_networks(
    before: np.ndarray,
    after: np.ndarray,
    chances: np.ndarray,
    lost: float | None,
    evidence: Evidence,
    has_source: bool,
) -> Verdict:
    """Judge two networks by their probabilities for items that have these `chances` of each class.

    `lost` is the accuracy that the adapted one loses on items that it was not taught, if it was.
    """
    estimates, old, new = {}, before.argmax(1), after.argmax(1)
    for role, labels in zip(ROLES, (old, new), strict=True):
        expected = chances[np.arange(len(labels)), labels].mean() * (1 - OPTIMISM)
        interval = max(0, expected - REACH), min(1, expected + REACH)
        estimates[role] = Estimate(accuracy=expected, interval=interval)
    signals = {"changed": float(np.mean(old != new))}
    reasons = [changed_reason(signals["changed"])]
    if lost is not None:
        signals["lead_of_encoder"] = lead = lost * (1 - OPTIMISM)
        if lead >= NOTABLE_LOSS and not evidence.objection:
            reasons.append(
                f"On new items, the adapted network is likely to be about {100 * lead:.0f} "
                "percentage points less accurate than on the target items that it was trained on. "
                "A run without --network uses acclimate's own encoder, which would not lose those "
                "points. More target items and more --minutes also reduce the loss."
            )
    chance = CHANCES[lost is not None and not evidence.objection] if signals["changed"] else None
    assumptions = f"{LACKING[has_source]} {ROUGH}"
    verdict = Verdict("unsure", reasons, estimates, signals, {}, assumptions, chance)
    return verdict.limited_by(evidence).with_chance_stated("original")
