"""What an input holds, before any model has said how it wants it."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from acclimate.data.margins import DROPPED, Margins


@dataclass(frozen=True)
class Items:
    name: str
    ids: np.ndarray
    content: list[Path] | np.ndarray | pd.DataFrame
    """Files, columns, or an array. An array of objects holds strings, arrays of any length, or
    files as bytes or paths."""
    labels: np.ndarray | None = None
    kind: str = field(default="table", kw_only=True)
    """The name of the modality that understands `content`."""
    margins: Margins = field(default_factory=Margins, kw_only=True)
    as_typed: Callable[[], pd.DataFrame] | None = field(default=None, kw_only=True)
    """Reads a large table's `content` again, with no cell turned into a number."""
    encoding: str | None = field(default=None, kw_only=True)
    """Of files of text, if the user stated one."""
    groups: np.ndarray | None = field(default=None, kw_only=True)
    """The name of each item's site, subject or recording, as text."""
    weights: np.ndarray | None = field(default=None, kw_only=True)
    """How much each item counts when it is learnt from. Only a source has them."""
    own_scores: np.ndarray | None = field(default=None, kw_only=True)
    """Of the user's estimator, if they are not to be asked of it: the source's are held out."""

    def __len__(self) -> int:
        return len(self.ids)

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
            return value_keys(self.content)
        with ThreadPoolExecutor() as threads:
            blocks = (self.content[start : start + 256] for start in range(0, len(self), 256))
            return _as_keys(threads.map(lambda paths: b"".join(map(_file_digest, paths)), blocks))

    def fingerprint(self, saved: str | None = None) -> str:
        """To compare with `saved`, which older runs took from a large table's cells as typed."""
        labels = b"" if self.labels is None else "\0".join(self.labels).encode(errors="replace")
        weights = b"" if self.weights is None else self.weights.tobytes()
        own = _digest(self.keys.tobytes() + labels + weights).hex()
        if saved in (None, own) or not self.as_typed:
            return own
        return replace(self, content=self.as_typed()).fingerprint()

    def naming(self) -> str:
        """A hash of what `fingerprint` leaves out: the names of the columns and of the items."""
        columns = self.content.columns if isinstance(self.content, pd.DataFrame) else ()
        names = [*columns, *(self.ids if self.ids.dtype == object else ())]
        return _digest("\0".join(map(str, names)).encode(errors="replace")).hex()

    def without_unread(self, columns_read: Callable[[list[str]], list[str]]) -> "Items":
        """Return the items as they may be stored or shown: with no dropped or unused column.

        Those are often names and addresses, which must not travel with a run or a page.
        """
        content, aside = self.content, self.margins.aside
        if isinstance(content, pd.DataFrame):
            content = content[columns_read(list(content.columns)) or content.columns]
        if aside is not None:
            aside = aside[[name for name in aside if self.margins.roles.get(name) != DROPPED]]
        return replace(self, content=content, margins=replace(self.margins, aside=aside))

    def select(self, index: np.ndarray) -> "Items":
        content: list[Path] | np.ndarray | pd.DataFrame
        if isinstance(self.content, list):
            content = [self.content[position] for position in index]
        else:
            content = self.content.take(index, axis=0)
        labels = None if self.labels is None else self.labels[index]
        margins = self.margins.select(index)
        return replace(
            self,
            ids=self.ids[index],
            content=content,
            labels=labels,
            margins=margins,
            groups=None if self.groups is None else self.groups[index],
            weights=None if self.weights is None else self.weights[index],
            own_scores=None if self.own_scores is None else self.own_scores[index],
            as_typed=None,
        )


def _hashable(cell: object) -> object:
    """The text of a long array leaves out its middle, and pandas cannot hash a list."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist() if cell.dtype == object else cell.tobytes()
    return repr(cell) if isinstance(cell, list | tuple | set | dict | bytes) else cell


def row_keys(frame: pd.DataFrame) -> np.ndarray:
    for name in [name for name, dtype in frame.dtypes.items() if dtype.kind == "O"]:
        cells = frame[name]
        may_nest = cells.dtype == object or isinstance(cells.dtype, pd.ArrowDtype)
        if may_nest and pd.api.types.infer_dtype(cells) != "string":
            frame = frame.assign(**{str(name): cells.astype(object).map(_hashable)})
    return np.asarray(pd.util.hash_pandas_object(frame, index=False, categorize=False))


def value_keys(values: Iterable[np.ndarray | str]) -> np.ndarray:
    return _as_keys(map(_value_digest, values))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]


def _value_digest(value: np.ndarray | str | bytes | Path) -> bytes:
    if isinstance(value, Path):
        return _file_digest(value)
    if isinstance(value, bytes):
        return _digest(value)
    if isinstance(value, str):
        return _digest(value.encode(errors="surrogatepass"))
    return _digest(repr(value.shape).encode() + value.tobytes())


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
