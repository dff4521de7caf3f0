"""Attacks by projected gradient descent (PGD), on any module from inputs in [0, 1] to logits."""

from acclimate.extras import require

require("torch", "acclimate.attacks")

from acclimate.training.attacks import is_robust, pgd

__all__ = ["is_robust", "pgd"]
