"""These names have moved to `hub` and `network`."""

from acclimate.models.networks.hub import _as_published as _as_published
from acclimate.models.networks.hub import from_pretrained as from_pretrained
from acclimate.models.networks.hub import has_transformers as has_transformers
from acclimate.models.networks.hub import head_classes as head_classes
from acclimate.models.networks.hub import head_notes as head_notes
from acclimate.models.networks.hub import rename_stored_weights as rename_stored_weights
from acclimate.models.networks.hub import transformers_library as transformers_library
from acclimate.models.networks.network import Backbone as Backbone
from acclimate.models.networks.network import count_flops as count_flops
from acclimate.models.networks.network import new_network as new_network
from acclimate.models.networks.network import vector_encoder as vector_encoder
