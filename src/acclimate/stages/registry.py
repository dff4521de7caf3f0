"""Every stage, by the `method` that recipes name it with. Each is imported when first named."""

import pkgutil

from acclimate.stages.base import Stage

STAGES = {
    "erm": "deep.methods.erm:ERMConfig",
    "probe": "deep.methods.probe:ProbeConfig",
    "fixmatch": "deep.methods.fixmatch:FixMatchConfig",
    "adversarial": "deep.methods.adversarial:AdversarialConfig",
    "swav": "deep.methods.swav:SwAVConfig",
    "simclr": "deep.methods.simclr:SimCLRConfig",
    "barlow": "deep.methods.barlow:BarlowConfig",
    "logistic": "stages.logistic:LogisticConfig",
    "reference": "stages.source_only:SourceOnlyConfig",
    "propagate": "stages.propagate:PropagateConfig",
    "tune": "deep.tuning.stage:TuneConfig",
    "pseudo-label": "stages.pseudo_label:PseudoLabelConfig",
}


def stage_type(method: str) -> type[Stage]:
    return pkgutil.resolve_name(f"acclimate.{STAGES[method]}")
