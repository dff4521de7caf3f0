"""The base classes for writing your own method, a function that tests it, and the built-in ones."""

from acclimate.extras import require

require("torch", "acclimate.methods")

from acclimate.research.contract import check_method
from acclimate.training.methods import Batch, Method, gather
from acclimate.training.methods.adversarial import Adversarial
from acclimate.training.methods.barlow import BarlowTwins
from acclimate.training.methods.coral import DeepCORAL
from acclimate.training.methods.dann import CDAN, DANN
from acclimate.training.methods.erm import ERM
from acclimate.training.methods.fixmatch import FixMatch
from acclimate.training.methods.noisy_student import NoisyStudent
from acclimate.training.methods.shot import SHOT, TENT
from acclimate.training.methods.simclr import SimCLR
from acclimate.training.methods.swav import SwAV
from acclimate.training.stage import (
    BothDomains,
    Contrastive,
    OnTarget,
    Stream,
    Supervised,
    Training,
)

__all__ = [  # noqa: RUF022 (the reference page follows this order)
    "Method", "Batch", "gather", "check_method",
    "BothDomains", "Supervised", "OnTarget", "Contrastive", "Training", "Stream",
    "ERM", "FixMatch", "SwAV", "SimCLR", "BarlowTwins", "Adversarial",
    "DANN", "CDAN", "DeepCORAL", "NoisyStudent", "SHOT", "TENT",
]  # fmt: skip
