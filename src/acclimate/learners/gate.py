"""Telling the target's groups apart by their features."""

from collections.abc import Sequence

import numpy as np

from acclimate.geometry.scaling import Scaler
from acclimate.heads.gated import Gated, gate_inputs
from acclimate.learners.linear import cross_validated, labelled_features, linear_path

MOST_ITEMS = 6000


def fit_gate(groups: Sequence[np.ndarray]) -> tuple[Gated, float]:
    """A head that still lacks each group's part, and how often it places a held-out item."""
    groups = [rows[: MOST_ITEMS // len(groups)] for rows in groups]
    rows = np.concatenate(groups)
    labels, scaler = np.repeat(np.arange(len(groups)), list(map(len, groups))), Scaler.of(rows)
    inputs = gate_inputs(rows, scaler.centre, scaler.scale)
    (gate,) = linear_path(labelled_features(inputs, labels, len(groups)), (1,))
    placed = np.mean(cross_validated(inputs, labels, len(groups)).argmax(1) == labels)
    return Gated(scaler.centre, scaler.scale, parts=(gate,)), float(placed)
