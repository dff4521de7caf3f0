"""The theory lab: the two papers' simple Gaussian models, which need only NumPy and SciPy."""

from acclimate.research.theory.shift_model import ShiftModel, sample_domains
from acclimate.research.theory.stoc import Training, target_accuracies
from acclimate.research.theory.transfer import Estimator, TransferModel, transfer_errors

__all__ = [
    "Estimator",
    "ShiftModel",
    "Training",
    "TransferModel",
    "sample_domains",
    "target_accuracies",
    "transfer_errors",
]
