"""Moved to `metrics`."""

from acclimate.models.tasks.metrics import (
    accuracy_given_up,
    aim,
    checked_metric,
    checked_positive,
    rare_class,
    settled,
    usual_positive,
)

__all__ = [
    "accuracy_given_up",
    "aim",
    "checked_metric",
    "checked_positive",
    "rare_class",
    "settled",
    "usual_positive",
]
