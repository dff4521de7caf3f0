"""Every kind of data. Of two equal claims on an input, the earlier wins."""

from typing import Any

from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.images.reader import ImageReader
from acclimate.modalities.series.reader import SeriesReader
from acclimate.modalities.sound.reader import SoundReader
from acclimate.modalities.tables.reader import TableReader
from acclimate.modalities.text.reader import TextReader

_KINDS = [ImageReader(), TableReader(), TextReader(), SoundReader(), SeriesReader()]
READERS: dict[str, Reader] = {reader.kind: reader for reader in _KINDS}


def reader_of(kind: str) -> Reader:
    """`kind` is that of some `Items`, a `Dataset` or a model's layout."""
    if kind not in READERS:
        raise AcclimateError(f"This acclimate has no models of kind {kind!r}. Upgrade acclimate.")
    return READERS[kind]


def modality_of(kind: str) -> Modality[Any]:
    """Any kind but a table imports torch."""
    return reader_of(kind).modality()
