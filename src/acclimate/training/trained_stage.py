"""These names have moved to `stage`."""

from acclimate.training.stage import Contrastive as Contrastive
from acclimate.training.stage import Training as Training
