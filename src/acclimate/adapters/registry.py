"""Every way to adapt on fixed features. Of two that earn their place, the earlier is preferred."""

from acclimate.adapters.base import Adapter
from acclimate.adapters.contrastive import ContrastiveSelfTraining
from acclimate.adapters.invariant import ContrastiveRidge, InvariantRidge
from acclimate.adapters.reweighting import ClassPriors, ImportanceWeights
from acclimate.adapters.scaling import DomainScaling, RescaledTarget
from acclimate.adapters.self_training import Centring, SelfTrainingEnsemble
from acclimate.models.tasks.base import Task

ADAPTERS: dict[str, Adapter] = {
    "contrastive": ContrastiveSelfTraining(),
    "centring": Centring(),
    "ensemble": SelfTrainingEnsemble(),
    "scaling": DomainScaling(),
    "priors": ClassPriors(),
}
"""The last is the gentlest, and stands as the adapted model when none earns its place."""

REGRESSION_ADAPTERS: dict[str, Adapter] = {
    "scaling": RescaledTarget(),
    "contrastive ridge": ContrastiveRidge(),
    "invariant": InvariantRidge(),
    "weights": ImportanceWeights(),
}


def adapters_for(task: Task) -> dict[str, Adapter]:
    return ADAPTERS if task.classes else REGRESSION_ADAPTERS
