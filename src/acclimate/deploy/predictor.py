"""Moved to `acclimate.deploy.endpoint`."""

from acclimate.deploy.endpoint import Endpoint as Predictor

__all__ = ["Predictor"]
