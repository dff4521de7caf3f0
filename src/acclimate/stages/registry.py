"""Every stage, by the `method` that recipes name it with."""

from acclimate.stages.base import Stage
from acclimate.stages.solved.logistic import LogisticConfig
from acclimate.stages.solved.propagate import PropagateConfig
from acclimate.stages.solved.pseudo_label import PseudoLabelConfig
from acclimate.stages.solved.reference.stage import ReferenceConfig
from acclimate.stages.trained.adversarial import AdversarialConfig
from acclimate.stages.trained.barlow import BarlowConfig
from acclimate.stages.trained.erm import ERMConfig
from acclimate.stages.trained.fixmatch import FixMatchConfig
from acclimate.stages.trained.probe import ProbeConfig
from acclimate.stages.trained.simclr import SimCLRConfig
from acclimate.stages.trained.swav import SwAVConfig

STAGES: dict[str, type[Stage]] = {
    "erm": ERMConfig,
    "probe": ProbeConfig,
    "fixmatch": FixMatchConfig,
    "adversarial": AdversarialConfig,
    "swav": SwAVConfig,
    "simclr": SimCLRConfig,
    "barlow": BarlowConfig,
    "logistic": LogisticConfig,
    "reference": ReferenceConfig,
    "propagate": PropagateConfig,
    "pseudo-label": PseudoLabelConfig,
}
