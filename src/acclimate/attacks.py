"""Projected gradient descent, on any module that maps inputs in [0, 1] to logits."""

from acclimate.extras import require

require("torch", "acclimate.attacks")

from acclimate.training.attacks import is_robust, pgd

__all__ = ["is_robust", "pgd"]
