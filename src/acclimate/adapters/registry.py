"""Every way to adapt on fixed features. Of two that earn their place, the earlier is preferred."""

from acclimate.adapters.base import Adapter
from acclimate.adapters.centring import Centring
from acclimate.adapters.class_priors import ClassPriors
from acclimate.adapters.contrastive.adapter import ContrastiveSelfTraining
from acclimate.adapters.domain_scaling import DomainScaling
from acclimate.adapters.ensemble.adapter import SelfTrainingEnsemble
from acclimate.adapters.regression.invariant import ContrastiveRidge, InvariantRidge
from acclimate.adapters.regression.scaling import RescaledTarget
from acclimate.adapters.regression.weighting import ImportanceWeights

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
