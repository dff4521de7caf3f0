"""An input's items as they were read (`Items`), and as rows that a model can take (`Pool`)."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from operator import getitem
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.labels import class_name
from acclimate.data.numbers import is_text
from acclimate.data.options import Reading
from acclimate.data.tables import find_column, first_few
from acclimate.errors import AcclimateError


def selected(record: Any, index: np.ndarray) -> dict[str, Any]:
    """Return the rows at `index` of each array, column or table among a dataclass's fields."""
    values = {name: getattr(record, name) for name in record.__dataclass_fields__}
    return {name: one.take(index, axis=0) for name, one in values.items() if hasattr(one, "take")}


def blocks(count: int, size: int) -> Iterator[np.ndarray]:
    """Yield the positions from 0 to `count`, at most `size` at a time."""
    for start in range(0, count, size):
        yield np.arange(start, min(start + size, count))


# The columns that are not features

LABEL, ID, GROUP, TIME, FILES, WEIGHT = "label", "id", "group", "time", "files", "weight"
DROPPED, LEFT_OUT = "dropped", "left out"
"""The roles of a column that is not used: by the user's choice, and by acclimate's."""


@dataclass(frozen=True)
class RowMetadata:
    """What a table says about its rows and columns, apart from what a model learns from."""

    roles: Mapping[str, str] = field(default_factory=dict)
    """Every column in its order. The role is empty for those that a modality decides on."""
    index: pd.Index | None = None
    """The index of a DataFrame or a Series that the user gave."""
    ids: pd.Series | None = None
    """The id column, in its own type."""
    groups: pd.Series | None = None
    aside: pd.DataFrame | None = None
    """All the columns that were set aside, which the user's estimator may still read."""

    def select(self, positions: np.ndarray) -> "RowMetadata":
        return replace(self, **selected(self, positions))

    def own_ids(self, positions: np.ndarray, otherwise: Any) -> Any:
        """Return the user's own ids of the rows at `positions`, or else their index.

        Results hold the index in their `id` column, and keep an index that counts from 0, since
        programs rely on that.
        """
        if self.ids is not None:
            return self.ids.array[positions]
        return otherwise if self.index is None else self.index[positions].to_flat_index().array


def written_ids(ids: pd.Series) -> np.ndarray:
    """Return an id column as text, which no number format can round."""
    if not (is_text(ids) or ids.dtype.kind in "iu"):
        ids = ids.astype(object).map(_id_text, na_action="ignore")
    return np.asarray(ids.astype("string").fillna("").to_numpy(object))


def _id_text(cell: object) -> str:
    if isinstance(cell, bytes) and not cell.isascii():
        return cell.hex()  # Parquet stores a UUID as 16 bytes.
    return cell if isinstance(cell, str) else class_name(cell)


def set_aside(frame: pd.DataFrame, reading: Reading) -> tuple[pd.DataFrame, RowMetadata]:
    """Split off the columns that are neither features nor labels. The table need not have them."""
    stated = [
        *((name, DROPPED) for name in reading.dropped),
        (reading.label_column, LABEL),
        (reading.id_column, ID),
        (reading.group_column, GROUP),
        (reading.time_column, TIME),
        (reading.weight_column, WEIGHT),
    ]
    found = {col: role for name, role in stated if name and (col := find_column(frame, name))}
    roles = dict.fromkeys(map(str, frame.columns.tolist()), "") | found
    # In a long table the id names a series, not a row, and its reader needs it and the time.
    staying = (LABEL, ID, TIME) if reading.has_rows_of_steps else (LABEL,)
    if not (aside := [name for name, role in found.items() if role not in staying]):
        return frame, RowMetadata(roles)
    by_role = {found[name]: frame[name] for name in aside}
    ids, groups = by_role.get(ID), by_role.get(GROUP)
    return frame.drop(columns=aside), RowMetadata(roles, ids=ids, groups=groups, aside=frame[aside])


# Items


@dataclass(frozen=True)
class Items:
    """What an input holds, before any model has said how it wants it."""

    name: str
    """For messages: a path, or words such as "the DataFrame"."""
    ids: np.ndarray
    content: list[Path] | np.ndarray | pd.DataFrame
    """Files, columns, or an array. An array of objects holds strings, arrays of any length, or
    files as bytes or paths."""
    labels: np.ndarray | None = None
    """As text, whether they are classes or numbers."""
    _: KW_ONLY
    kind: str = "table"
    """The name of the modality that understands `content`."""
    metadata: RowMetadata = field(default_factory=RowMetadata)
    as_typed: Callable[[], pd.DataFrame] | None = None
    """Reads a large table's `content` again, with no cell turned into a number."""
    encoding: str | None = None
    """The encoding of text files, if the user stated one."""
    groups: np.ndarray | None = None
    """The name of each item's site, subject or recording, as text."""
    weights: np.ndarray | None = None
    """How much each item counts in training. Only a source has them."""
    estimator_scores: np.ndarray | None = None
    """Scores to use instead of calling the user's estimator. The source's are held-out scores."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def known_labels(self) -> np.ndarray:
        assert self.labels is not None, "this input was read as unlabelled"
        return self.labels

    def select(self, index: np.ndarray) -> "Items":
        """Return the items at these positions."""
        changes = selected(self, index)
        if isinstance(self.content, list):
            changes["content"] = [self.content[position] for position in index]
        return replace(self, **changes, metadata=self.metadata.select(index), as_typed=None)

    def without_unread(self, columns_read: Callable[[list[str]], list[str]]) -> "Items":
        """Return the items as they may be stored or shown: with no dropped or unused column.

        Those are often names and addresses, which must not travel with a run or a page.
        """
        content, aside = self.content, self.metadata.aside
        if isinstance(content, pd.DataFrame):
            content = content[columns_read(list(content.columns)) or content.columns]
        if aside is not None:
            aside = aside[[name for name in aside if self.metadata.roles.get(name) != DROPPED]]
        return replace(self, content=content, metadata=replace(self.metadata, aside=aside))

    @cached_property
    def keys(self) -> np.ndarray:
        """A uint64 hash of each item's content, whatever its name or label."""
        content = self.content
        if isinstance(content, pd.DataFrame):
            return row_keys(content)
        if isinstance(content, np.ndarray) or not content:
            return value_keys(content)
        with ThreadPoolExecutor() as threads:
            parts = (content[start : start + 256] for start in range(0, len(self), 256))
            return np.concatenate(list(threads.map(value_keys, parts)))

    def fingerprint(self, saved: str | None = None) -> str:
        """Return a hash of the content, the labels and the weights, by which a run knows its data.

        A large table has a second one, of its cells as typed. That is returned if the first is not
        the `saved` one.
        """
        labels = b"" if self.labels is None else "\0".join(self.labels).encode(errors="replace")
        weights = b"" if self.weights is None else self.weights.tobytes()
        found = _digest(self.keys.tobytes() + labels + weights).hex()
        if saved in (None, found) or not self.as_typed:
            return found
        return replace(self, content=self.as_typed()).fingerprint()

    def naming(self) -> str:
        """Return a hash of what `fingerprint` leaves out: the names of columns and of items."""
        columns = self.content.columns if isinstance(self.content, pd.DataFrame) else ()
        names = [*columns, *(self.ids if self.ids.dtype == object else ())]
        return _digest("\0".join(map(str, names)).encode(errors="replace")).hex()


# Hashes of content. Runs store them, so they must not change.


def _hashable(cell: object) -> object:
    """Return a cell in a form that pandas can hash. A long array's text would omit its middle."""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist() if cell.dtype == object else cell.tobytes()
    return repr(cell) if isinstance(cell, list | tuple | set | dict | bytes) else cell


def row_keys(frame: pd.DataFrame) -> np.ndarray:
    """Return a uint64 hash of each row."""
    for name, dtype in frame.dtypes.items():
        may_nest = dtype.kind == "O" and isinstance(dtype, np.dtype | pd.ArrowDtype)
        if may_nest and pd.api.types.infer_dtype(frame[name]) != "string":
            frame = frame.assign(**{str(name): frame[name].astype(object).map(_hashable)})
    return np.asarray(pd.util.hash_pandas_object(frame, index=False, categorize=False))


def value_keys(values: Iterable[np.ndarray | str | bytes | Path]) -> np.ndarray:
    """Return a uint64 hash of each value, or of each file's content."""
    return np.frombuffer(b"".join(map(_digest, values)), "<u8")


def _digest(value: np.ndarray | str | bytes | Path) -> bytes:
    if isinstance(value, Path):
        try:
            digest = hashlib.sha256()
            with value.open("rb", buffering=0) as file:
                while block := file.read(1 << 16):  # Quicker than `file_digest` for small files.
                    digest.update(block)
            return digest.digest()[:8]
        except OSError:
            return bytes(8)  # Decoding names the file and skips it.
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    elif not isinstance(value, bytes):
        value = repr(value.shape).encode() + value.tobytes()
    return hashlib.sha256(value).digest()[:8]


# Rows for a model


class Rows(Protocol):
    """An array in memory, a memory-mapped one, or files decoded on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Pool:
    """Rows of one `InputFormat`, which can be selected and joined without being copied."""

    stores: tuple[Any, ...]
    """`Rows`; or, in `originals`, `Items`."""
    store_of: np.ndarray
    row_of: np.ndarray
    """Each row's position within its store."""
    keys: np.ndarray
    """A hash of each row's content."""
    originals: "Pool | None" = None
    """The same items as the user gave them. See `on_items`."""

    @classmethod
    def of(cls, rows: Rows | Items, keys: np.ndarray) -> "Pool":
        return cls((rows,), np.zeros(len(keys), np.int32), np.arange(len(keys)), keys)

    @classmethod
    def join(cls, pools: Sequence["Pool"]) -> "Pool":
        originals = [pool.originals for pool in pools if pool.originals is not None]
        offsets = np.cumsum([0, *(len(pool.stores) for pool in pools[:-1])])
        return cls(
            tuple(store for pool in pools for store in pool.stores),
            np.concatenate([pool.store_of + o for pool, o in zip(pools, offsets, strict=True)]),
            np.concatenate([pool.row_of for pool in pools]),
            np.concatenate([pool.keys for pool in pools]),
            cls.join(originals) if len(originals) == len(pools) else None,
        )

    def __len__(self) -> int:
        return len(self.keys)

    def select(self, index: np.ndarray) -> "Pool":
        """Return the rows at these positions, or under this mask."""
        originals = None if self.originals is None else self.originals.select(index)
        places = self.store_of[index], self.row_of[index]
        return Pool(self.stores, *places, self.keys[index], originals)

    def take(self, index: np.ndarray | slice, fetch: Callable[..., Any] = getitem) -> np.ndarray:
        """Return the rows at `index` as one array. `fetch(store, positions)` gets them."""
        store_of, row_of = self.store_of[index], self.row_of[index]
        if len(self.stores) == 1 or not len(row_of):
            return np.asanyarray(fetch(self.stores[0], row_of))
        parts = [fetch(self.stores[n], row_of[store_of == n]) for n in np.unique(store_of)]
        return np.concatenate(parts)[np.argsort(np.argsort(store_of, kind="stable"))]

    def made_from(self, items: Items) -> "Pool":
        """Return the same rows, remembering the items that they were made from."""
        return replace(self, originals=Pool.of(items, self.keys))

    def on_items(self, function: Callable[[Items], np.ndarray]) -> np.ndarray:
        """Return a result for each row, by applying `function` to the items behind the rows."""
        assert self.originals is not None
        return self.originals.take(slice(None), lambda items, index: function(items.select(index)))


# Items that cannot be read

MAX_UNREADABLE_SHARE = 0.1
UNREADABLE_ALWAYS_ALLOWED = 3

Failures = dict[int, str]
"""Why the item at each position cannot be read."""


@dataclass(frozen=True)
class Prepared:
    """The readable items of an input, in its own order, and their rows."""

    items: Items
    pool: Pool
    skipped: dict[str, str]
    """Why each of the others, by id, cannot be read."""

    @classmethod
    def of(cls, items: Items, pool: Pool, failures: Failures) -> "Prepared":
        """Leave out the unreadable items. `pool` has a row for every item, readable or not."""
        pool = pool.made_from(items)
        if not failures:
            return cls(items, pool, {})
        kept = np.delete(np.arange(len(items)), list(failures))
        skipped = {str(items.ids[position]): reason for position, reason in failures.items()}
        return cls(items.select(kept), pool.select(kept), skipped)

    @property
    def ids(self) -> np.ndarray:
        return self.items.ids


def warn_about(items: Items, details: Mapping[int, str], problem: str, outcome: str) -> None:
    """Warn of the items at the positions in `details`. `problem` completes "3 of 600 ..."."""
    if details:
        warn(f"{_summary(items, details, problem)} {outcome}")


def _summary(items: Items, details: Mapping[int, str], problem: str) -> str:
    named = [f"{items.ids[place]} ({why})" for place, why in details.items()]
    return f"{len(details):,} of {len(items):,} {problem}: {first_few(named, 10, '; ')}."


def report_unreadable(items: Items, failures: Failures, noun: str, strict: bool) -> None:
    """Warn of unreadable items, or raise an error if no item can be read.

    With `strict`, it is also an error if over three items and over a tenth are unreadable.
    """
    problem = f"{noun} in {items.name} cannot be read"
    allowed = max(UNREADABLE_ALWAYS_ALLOWED, MAX_UNREADABLE_SHARE * len(items))
    is_too_many = strict and len(failures) > allowed
    if failures and (len(failures) == len(items) or is_too_many):
        summary = _summary(items, failures, problem)
        raise AcclimateError(f"{summary} That is too many to skip. Fix or remove them.")
    warn_about(items, failures, problem, "Skipping them.")
