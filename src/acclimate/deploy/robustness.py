"""Moved to `acclimate.deploy.evaluate`."""

from acclimate.deploy.evaluate import ATTACK_RESTARTS, ATTACK_STEPS, robust_accuracy

__all__ = ["ATTACK_RESTARTS", "ATTACK_STEPS", "robust_accuracy"]
