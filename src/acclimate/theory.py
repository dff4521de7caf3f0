"""The theory lab: the two papers' Gaussian models, solved with NumPy and SciPy."""

from acclimate.research.theory import *  # noqa: F403
from acclimate.research.theory import __all__  # noqa: F401
