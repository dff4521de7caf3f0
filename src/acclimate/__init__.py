"""The best model for a new domain, from labels in an old one."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from acclimate.errors import AcclimateError

if TYPE_CHECKING:
    from acclimate.api import adapt, audit, check, compare, load, monitor, recipes, transfer, update
    from acclimate.classifier import Classifier, Predictor
    from acclimate.deploy.serve.command import serve
    from acclimate.estimator import AdaptiveClassifier, AdaptiveRegressor
    from acclimate.pipeline.labelling import label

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
    "label",
    "load",
    "monitor",
    "recipes",
    "serve",
    "transfer",
    "update",
]
_HOMES = {
    "AdaptiveClassifier": "estimator",
    "AdaptiveRegressor": "estimator",
    "Classifier": "classifier",
    "Predictor": "classifier",
    "label": "pipeline.labelling",
    "serve": "deploy.serve.command",
    "_load_pyfunc": "deploy.export.mlflow_model",
}
# MLflow opens a folder by calling `_load_pyfunc` in the module that the folder names, and the first
# ones name this. It is not in `store.migrate`, because it must hold after `import acclimate` alone.
sys.modules["acclimate.exporting.mlflow_model"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `acclimate --help` and the theory lab never load torch.
    if name in ("attacks", "losses", "methods"):
        return importlib.import_module(f"acclimate.{name}")
    if name not in __all__ and name not in _HOMES:
        raise AttributeError(f"module 'acclimate' has no attribute {name!r}")
    return getattr(importlib.import_module(f"acclimate.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
