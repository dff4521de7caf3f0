"""Moved to `labels.learning`."""

from acclimate.labels.learning import LabelledItems

__all__ = ["LabelledItems"]
