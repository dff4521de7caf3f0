"""What an input holds, before any model has said how it wants it."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Items:
    name: str
    ids: np.ndarray
    content: list[Path] | np.ndarray | pd.DataFrame
    """Image files, uint8 (N, H, W, C) pixels, or feature columns."""
    labels: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_table(self) -> bool:
        return isinstance(self.content, pd.DataFrame)

    @property
    def known_labels(self) -> np.ndarray:
        assert self.labels is not None, "this input was read as unlabelled"
        return self.labels

    @cached_property
    def keys(self) -> np.ndarray:
        """A uint64 hash of each item's content, whatever its name or label."""
        if isinstance(self.content, pd.DataFrame):
            return row_keys(self.content)
        if isinstance(self.content, np.ndarray):
            shape = repr(self.content.shape[1:]).encode()
            return _as_keys(_digest(shape + pixels.tobytes()) for pixels in self.content)
        with ThreadPoolExecutor() as threads:
            blocks = (self.content[start : start + 256] for start in range(0, len(self), 256))
            return _as_keys(threads.map(lambda paths: b"".join(map(_file_digest, paths)), blocks))

    def fingerprint(self) -> str:
        labels = b"" if self.labels is None else "\0".join(self.labels).encode(errors="replace")
        return _digest(self.keys.tobytes() + labels).hex()

    def select(self, index: np.ndarray) -> "Items":
        content: list[Path] | np.ndarray | pd.DataFrame
        if isinstance(self.content, list):
            content = [self.content[position] for position in index]
        else:
            content = self.content.take(index, axis=0)
        labels = None if self.labels is None else self.labels[index]
        return Items(self.name, self.ids[index], content, labels)


def row_keys(frame: pd.DataFrame) -> np.ndarray:
    return np.asarray(pd.util.hash_pandas_object(frame, index=False, categorize=False))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]


def _file_digest(path: Path) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 16):
                digest.update(block)
            return digest.digest()[:8]
    except OSError:
        return bytes(8)  # Decoding names the file and skips it.


def _as_keys(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), "<u8")
