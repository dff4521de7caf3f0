"""The losses of the built-in methods, as functions of ordinary tensors.

Under torch.distributed, a loss that compares items with each other uses the rows of all devices."""

from acclimate.extras import require

require("torch", "acclimate.losses")

from acclimate.training.methods import entropy
from acclimate.training.methods.barlow import barlow_twins_loss
from acclimate.training.methods.coral import coral_loss
from acclimate.training.methods.dann import domain_loss, reverse_gradient
from acclimate.training.methods.fixmatch import pseudo_label_loss
from acclimate.training.methods.noisy_student import soft_label_loss
from acclimate.training.methods.shot import information_maximisation_loss
from acclimate.training.methods.simclr import nt_xent_loss
from acclimate.training.methods.swav import sinkhorn, swapped_prediction_loss

__all__ = [
    "barlow_twins_loss",
    "coral_loss",
    "domain_loss",
    "entropy",
    "information_maximisation_loss",
    "nt_xent_loss",
    "pseudo_label_loss",
    "reverse_gradient",
    "sinkhorn",
    "soft_label_loss",
    "swapped_prediction_loss",
]
