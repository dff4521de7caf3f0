"""The methods that run on the training loop, by the name that recipes use."""

from acclimate.stages.base import Method
from acclimate.stages.trained.adversarial import Adversarial
from acclimate.stages.trained.barlow import BarlowTwins
from acclimate.stages.trained.erm import ERM
from acclimate.stages.trained.fixmatch import FixMatch
from acclimate.stages.trained.probe import Probe
from acclimate.stages.trained.simclr import SimCLR
from acclimate.stages.trained.swav import SwAV

METHODS: dict[str, type[Method]] = {
    "erm": ERM,
    "probe": Probe,
    "fixmatch": FixMatch,
    "adversarial": Adversarial,
    "swav": SwAV,
    "simclr": SimCLR,
    "barlow": BarlowTwins,
}
