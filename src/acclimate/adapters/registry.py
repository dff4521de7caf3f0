"""Every way to adapt on fixed features. If two pass their checks, the earlier is preferred."""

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
"""The middle two are also part of the average, and are used alone only if held-out groups or labels
favour them. The last changes the least, and is the adapted model if none passes its checks."""

REGRESSION_ADAPTERS: dict[str, Adapter] = {
    "scaling": RescaledTarget(),
    "contrastive ridge": ContrastiveRidge(),
    "invariant": InvariantRidge(),
    "weights": ImportanceWeights(),
}


def adapters_for(task: Task) -> dict[str, Adapter]:
    return ADAPTERS if task.classes else REGRESSION_ADAPTERS
