"""Recognising degenerate training from the logged metrics."""

import math

from acclimate.errors import CollapseError
from acclimate.runs.run import Record

SETTLING_STEPS = 150
"""Healthy training can look degenerate for this long."""
RECORDS_IN_A_ROW = 3
LEAST_SPREAD = 1e-5
UNIFORM_TOLERANCE = 0.005
SWALLOWED_SHARE = 0.95


def check_for_collapse(history: list[Record], title: str, largest_expected_share: float) -> None:
    def stop(cause: str, remedy: str) -> CollapseError:
        return CollapseError(
            f"Training collapsed in stage {title!r} at step {history[-1]['step']}: {cause}. "
            f"{remedy}"
        )

    slower = f"Lower the learning rate with --set {title}.learning_rate=VALUE"
    if not math.isfinite(history[-1]["loss"]):
        raise stop("the loss is not finite", f"{slower}.")
    recent = [record for record in history if record["step"] >= SETTLING_STEPS][-RECORDS_IN_A_ROW:]
    if len(recent) < RECORDS_IN_A_ROW:
        return
    if all(record.get("feature_spread", math.inf) < LEAST_SPREAD for record in recent):
        raise stop("all items get the same features", f"{slower}, and check that the items differ.")
    # A slow learner lingers near this loss, and dips below it now and then.
    lately = [record for record in history if record["step"] > history[-1]["step"] - SETTLING_STEPS]
    if all(
        abs(record["loss"] - record.get("uniform_loss", math.inf))
        < UNIFORM_TOLERANCE * record["loss"]
        for record in recent + lately
    ):
        raise stop(
            "the loss is stuck at its value for uniform guesses",
            "An item's views may have too little in common. Try --set local_crops=0, --set "
            f"crop_area=0.6 or a larger batch, with --set {title}.batch_size=N.",
        )
    limit = max(SWALLOWED_SHARE, (1 + largest_expected_share) / 2)
    if all(record.get("largest_share", 0) > limit for record in recent):
        raise stop(
            f"one class took {recent[-1]['largest_share']:.0%} of the pseudo-labels",
            f"Balance them with --set {title}.balance=1, or state --target-shares if the target "
            "really is that one-sided.",
        )
