"""Recognising clips in folders, manifests, lists and a table's cells."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.inputs import Array, Container, Folder, Manifest, Table
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.sound import files

SAMPLE = 20
MAX_NUMBERS_BESIDE_CLIPS = 12
"""A list of clips may give times, folds and speakers. Features start at 13 cepstral numbers."""


def _is_clip(cell: Any) -> bool:
    """Hugging Face's cells are {bytes, path}, or once decoded {array, sampling_rate}."""
    if isinstance(cell, Mapping):
        is_named_so = Path(str(cell.get("path"))).suffix.lower() in files.SUFFIXES
        return is_named_so or {"array", "sampling_rate"} <= set(cell) or _is_clip(cell.get("bytes"))
    return isinstance(cell, bytes) and files.is_sound(cell)


def _hold_clips(cells: np.ndarray | pd.Series) -> bool:
    sample = pd.Series(cells[:SAMPLE], dtype=object).dropna()
    return sum(map(_is_clip, sample)) > len(sample) / 2


def _clip_column(table: Table) -> str | None:
    columns = (name for name, dtype in table.frame.dtypes.items() if dtype.kind in "OS")
    return next((str(name) for name in columns if _hold_clips(table.frame[name].array)), None)


def _is_list(array: Array) -> bool:
    return array.key is None and array.dtype == object and len(array.shape) == 1


def _stored(cell: Any, root: Path) -> files.Stored:
    if isinstance(cell, Mapping):
        if cell.get("array") is not None and cell.get("sampling_rate"):
            samples, buffer = np.asarray(cell["array"], np.float32).T, io.BytesIO()
            files.library().write(buffer, samples, int(cell["sampling_rate"]), "FLOAT", format="AU")
            return buffer.getvalue()
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str | Path):
        return root / cell
    return cell if isinstance(cell, bytes) else b""  # Decoding names it and skips it.


def _clips(cells: Iterable[Any], root: Path) -> np.ndarray:
    return np.fromiter((_stored(cell, root) for cell in cells), object)


class SoundReader(Reader):
    kind = called = "sound"
    noun = "clips"
    suffixes = files.SUFFIXES

    def claim(self, container: Container, reading: Reading) -> float:
        if isinstance(container, Folder | Manifest):
            return container.share(self.suffixes)
        if isinstance(container, Array):
            return float(_is_list(container) and _hold_clips(container.load()))
        if _clip_column(container):
            return 1
        return container.claim_by_files(self.suffixes, MAX_NUMBERS_BESIDE_CLIPS)

    def read(self, container: Container, reading: Reading) -> Items | None:
        if isinstance(container, Folder):
            return container.items(self.kind, self.suffixes, self.noun)
        if isinstance(container, Manifest):
            return container.listed(self.kind)
        if isinstance(container, Array):
            cells = container.load() if _is_list(container) else ()
            if not any(isinstance(cell, bytes | Mapping) for cell in cells):
                return None
            return container.items(self.kind, _clips(cells, Path()))
        if column := _clip_column(container):
            return container.items(self.kind, _clips(container.frame[column], container.root))
        listed = container.listed_files(self.suffixes)
        return listed.listed(self.kind) if listed else None

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.sound.modality import Sound

        return Sound()
