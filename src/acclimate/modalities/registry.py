"""Every kind of data. Of two equal claims on an input, the earlier wins."""

from typing import Any

from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality
from acclimate.modalities.images.modality import Images
from acclimate.modalities.series.modality import Series
from acclimate.modalities.sound.modality import Sound
from acclimate.modalities.tables.modality import Tables
from acclimate.modalities.text.modality import Text

_KINDS: list[Modality[Any]] = [
    Images(),
    Tables(),
    Text(),
    Sound(),
    Series(),
]
MODALITIES = {modality.kind: modality for modality in _KINDS}


def modality_of(kind: str) -> Modality[Any]:
    """`kind` is that of some `Items`, a `Dataset` or a model's layout."""
    if kind not in MODALITIES:
        raise AcclimateError(f"This acclimate has no models of kind {kind!r}. Upgrade acclimate.")
    return MODALITIES[kind]
