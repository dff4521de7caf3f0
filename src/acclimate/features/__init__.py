"""Stages that solve for a head, or for labels, on fixed features instead of taking steps."""

from acclimate.features.logistic import LogisticConfig
from acclimate.features.propagate import PropagateConfig
from acclimate.features.pseudo_label import PseudoLabelConfig
from acclimate.methods.base import Stage

SOLVERS: dict[str, type[Stage]] = {
    "logistic": LogisticConfig,
    "propagate": PropagateConfig,
    "pseudo-label": PseudoLabelConfig,
}
