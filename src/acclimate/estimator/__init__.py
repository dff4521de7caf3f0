"""Adaptation on arrays and DataFrames, with scikit-learn's and SKADA's conventions."""

from acclimate.estimator.classifier import AdaptiveClassifier
from acclimate.estimator.regressor import AdaptiveRegressor

__all__ = ["AdaptiveClassifier", "AdaptiveRegressor"]
