"""Stages that solve for a head, or for labels, on fixed features instead of taking steps."""

from acclimate.stages.base import Stage
from acclimate.stages.solved.logistic import LogisticConfig
from acclimate.stages.solved.propagate import PropagateConfig
from acclimate.stages.solved.pseudo_label import PseudoLabelConfig

SOLVERS: dict[str, type[Stage]] = {
    "logistic": LogisticConfig,
    "propagate": PropagateConfig,
    "pseudo-label": PseudoLabelConfig,
}
