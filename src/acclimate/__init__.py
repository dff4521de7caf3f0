"""The best model for a new domain, from labels in an old one."""

import importlib
from typing import TYPE_CHECKING, Any

from acclimate.errors import AcclimateError

if TYPE_CHECKING:
    from acclimate.api import adapt, audit, check, compare, load, monitor, transfer, update
    from acclimate.classifier import Classifier, Predictor
    from acclimate.deploy.serve.command import serve
    from acclimate.estimator import AdaptiveClassifier, AdaptiveRegressor

__all__ = [
    "AcclimateError",
    "AdaptiveClassifier",
    "AdaptiveRegressor",
    "Classifier",
    "Predictor",
    "adapt",
    "audit",
    "check",
    "compare",
    "load",
    "monitor",
    "serve",
    "transfer",
    "update",
]
_HOMES = {
    "AdaptiveClassifier": "estimator",
    "AdaptiveRegressor": "estimator",
    "Classifier": "classifier",
    "Predictor": "classifier",
    "serve": "deploy.serve.command",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `acclimate --help` and the theory lab never load torch.
    if name not in __all__:
        raise AttributeError(f"module 'acclimate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"acclimate.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
