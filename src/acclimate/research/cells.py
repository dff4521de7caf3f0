"""The earlier name of `experiment`."""

from acclimate.research.experiment import split_labelled as split_labelled
