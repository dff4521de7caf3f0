"""Every way to adapt on fixed features. Of two that earn their place, the earlier is preferred."""

from acclimate.adapters.base import Adapter
from acclimate.adapters.class_priors import ClassPriors
from acclimate.adapters.domain_scaling import DomainScaling
from acclimate.adapters.ensemble.adapter import SelfTrainingEnsemble

ADAPTERS: dict[str, Adapter] = {
    "ensemble": SelfTrainingEnsemble(),
    "scaling": DomainScaling(),
    "priors": ClassPriors(),
}
"""The last is the gentlest, and stands as the adapted model when none earns its place."""
