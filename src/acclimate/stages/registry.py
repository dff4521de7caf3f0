"""Every stage, by the `method` that recipes name it with."""

from acclimate.deep.methods.adversarial import AdversarialConfig
from acclimate.deep.methods.barlow import BarlowConfig
from acclimate.deep.methods.erm import ERMConfig
from acclimate.deep.methods.fixmatch import FixMatchConfig
from acclimate.deep.methods.probe import ProbeConfig
from acclimate.deep.methods.simclr import SimCLRConfig
from acclimate.deep.methods.swav import SwAVConfig
from acclimate.stages.base import Stage
from acclimate.stages.logistic import LogisticConfig
from acclimate.stages.propagate import PropagateConfig
from acclimate.stages.pseudo_label import PseudoLabelConfig
from acclimate.stages.source_only import SourceOnlyConfig

STAGES: dict[str, type[Stage]] = {
    "erm": ERMConfig,
    "probe": ProbeConfig,
    "fixmatch": FixMatchConfig,
    "adversarial": AdversarialConfig,
    "swav": SwAVConfig,
    "simclr": SimCLRConfig,
    "barlow": BarlowConfig,
    "logistic": LogisticConfig,
    "reference": SourceOnlyConfig,
    "propagate": PropagateConfig,
    "pseudo-label": PseudoLabelConfig,
}
