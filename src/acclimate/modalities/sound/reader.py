"""Recognising clips in folders, manifests and lists."""

from typing import Any

from acclimate.data.inputs import Container, Folder, Manifest, Table
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.sound import decoding


class SoundReader(Reader):
    kind = called = "sound"
    noun = "clips"
    suffixes = decoding.SUFFIXES

    def claim(self, container: Container, reading: Reading) -> float:
        if isinstance(container, Table):
            return float(bool(container.listed_files(self.suffixes)) and not container.has_features)
        return container.share(self.suffixes) if isinstance(container, Folder | Manifest) else 0

    def read(self, container: Container, reading: Reading) -> Items | None:
        if isinstance(container, Folder):
            return container.items(self.kind, self.suffixes, self.noun)
        listed = (
            container.listed_files(self.suffixes) if isinstance(container, Table) else container
        )
        return listed.listed(self.kind) if isinstance(listed, Manifest) else None

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.sound.modality import Sound

        return Sound()
