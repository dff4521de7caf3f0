"""The methods that run on the training loop, by the name that recipes use."""

from acclimate.methods.adversarial import Adversarial
from acclimate.methods.barlow import BarlowTwins
from acclimate.methods.base import Method
from acclimate.methods.erm import ERM
from acclimate.methods.fixmatch import FixMatch
from acclimate.methods.probe import Probe
from acclimate.methods.simclr import SimCLR
from acclimate.methods.swav import SwAV

METHODS: dict[str, type[Method]] = {
    "erm": ERM,
    "probe": Probe,
    "fixmatch": FixMatch,
    "adversarial": Adversarial,
    "swav": SwAV,
    "simclr": SimCLR,
    "barlow": BarlowTwins,
}
