"""The public name of the theory lab, which lives in `acclimate.research.theory`."""

import importlib
import pkgutil
import sys
from typing import Any

from acclimate.research import theory as _lab
from acclimate.research.theory import *  # noqa: F403
from acclimate.research.theory import __all__  # noqa: F401

# Both names must give the same modules, or a class would differ from itself.
for _found in pkgutil.walk_packages(_lab.__path__, f"{_lab.__name__}."):
    sys.modules[_found.name.replace(_lab.__name__, __name__)] = importlib.import_module(_found.name)


def __getattr__(name: str) -> Any:
    return getattr(_lab, name)
