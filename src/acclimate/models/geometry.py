"""Moved to `feature_space`."""

from acclimate.models.feature_space import (
    FEWEST,
    Shift,
    coherence,
    measure_shift,
    nearest_in,
    neighbour_graph,
)

__all__ = ["FEWEST", "Shift", "coherence", "measure_shift", "nearest_in", "neighbour_graph"]
