"""Every way to adapt on fixed features. Of two that earn their place, the earlier is preferred."""

from acclimate.adapters.average import Average, SelfTraining
from acclimate.adapters.base import Adapter
from acclimate.adapters.invariant import ContrastiveRidge, InvariantRidge
from acclimate.adapters.reweighting import ClassPriors, ImportanceWeights
from acclimate.adapters.scaling import DomainScaling, RescaledTarget
from acclimate.models.tasks.base import Task

ADAPTERS: dict[str, Adapter] = {
    "average": Average(),
    "self-training": SelfTraining(),
    "scaling": DomainScaling(),
    "priors": ClassPriors(),
}
"""The middle two are also part of the average, and stand alone only where held-out groups or labels
favour them. The last is the gentlest, and is the adapted model when none earns its place."""

REGRESSION_ADAPTERS: dict[str, Adapter] = {
    "scaling": RescaledTarget(),
    "contrastive ridge": ContrastiveRidge(),
    "invariant": InvariantRidge(),
    "weights": ImportanceWeights(),
}


def adapters_for(task: Task) -> dict[str, Adapter]:
    return ADAPTERS if task.classes else REGRESSION_ADAPTERS
