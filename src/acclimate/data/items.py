"""What an input holds, before any model has said how it wants it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol, cast

import numpy as np
import pandas as pd

from acclimate.console import warn
from acclimate.data.labels import class_name
from acclimate.data.options import Reading
from acclimate.data.tables import find_column, is_text
from acclimate.errors import AcclimateError

# The columns that the user sets apart from the features, and a DataFrame's own index.

LABEL, ID, GROUP, TIME, FILES, WEIGHT = "label", "id", "group", "time", "files", "weight"
DROPPED, LEFT_OUT = "dropped", "left out"
"""By the user, and by acclimate."""


@dataclass(frozen=True)
class Margins:
    """What a table says about its rows and columns, apart from what a model learns from."""

    roles: Mapping[str, str] = field(default_factory=dict)
    """Every column in its order. The role is empty for those that a modality decides on."""
    index: pd.Index | None = None
    ids: pd.Series | None = None
    """The id column, in its own type."""
    groups: pd.Series | None = None
    times: pd.Series | None = None
    """None in a long table, whose reader takes the column."""
    aside: pd.DataFrame | None = None
    """All those columns and the dropped ones, which the user's own estimator may yet read."""

    def select(self, positions: np.ndarray) -> "Margins":
        index = None if self.index is None else self.index[positions]
        columns = (self.ids, self.groups, self.times, self.aside)
        kept = (None if cells is None else cells.iloc[positions] for cells in columns)
        return Margins(self.roles, index, *kept)

    def with_role(self, column: str, role: str) -> "Margins":
        return replace(self, roles={**self.roles, column: self.roles.get(column) or role})

    def written_ids(self) -> np.ndarray | None:
        """As text, which no number format can round."""
        if self.ids is None:
            return None
        if is_text(self.ids) or self.ids.dtype.kind in "iu":
            return self.ids.astype("string").fillna("").to_numpy(object)
        cells = zip(self.ids, self.ids.isna(), strict=True)
        return np.array(["" if is_gap else _as_text(cell) for cell, is_gap in cells], object)

    def restored(self, results: pd.DataFrame, positions: np.ndarray) -> pd.DataFrame:
        """`results` for the rows at `positions`, ready to be joined to the user's table.

        Their index goes into `id`: programs rely on the results themselves counting from 0.
        """
        own = self.select(positions)
        if own.ids is not None:
            return results.assign(id=own.ids.array)
        return results if own.index is None else results.assign(id=own.index.to_flat_index().array)


def _as_text(cell: object) -> str:
    if isinstance(cell, bytes) and not cell.isascii():
        return cell.hex()  # Parquet stores a UUID as 16 bytes.
    return cell if isinstance(cell, str) else class_name(cell)


def set_aside(frame: pd.DataFrame, reading: Reading) -> tuple[pd.DataFrame, Margins]:
    """`frame` without the columns that are neither features nor labels. It need not have them."""
    stated = [
        *((name, DROPPED) for name in reading.dropped),
        (reading.label_column, LABEL),
        (reading.id_column, ID),
        (reading.group_column, GROUP),
        (reading.time_column, TIME),
        (reading.weight_column, WEIGHT),
    ]
    found = {col: role for name, role in stated if name and (col := find_column(frame, name))}
    roles = dict.fromkeys(map(str, frame.columns), "") | found
    # In a long table the id names a series, not a row, and its reader needs it and the time.
    gone = (DROPPED, GROUP, WEIGHT, *(() if reading.has_rows_of_steps else (ID, TIME)))
    aside = {role: frame[name] for name, role in found.items() if role in gone}
    margins = Margins(roles, None, aside.get(ID), aside.get(GROUP), aside.get(TIME))
    if unwanted := [name for name in found if found[name] in gone]:
        return frame.drop(columns=unwanted), replace(margins, aside=frame[unwanted])
    return frame, margins


# What an input holds, before any model has said how it wants it.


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


# Model-ready rows that can be selected and joined without copying them.


class Rows(Protocol):
    """An array in memory, a memory-mapped one, or files decoded on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class _Mapped:
    items: Items
    function: Callable[[Items], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        assert self.function
        return self.function(self.items.select(index))


@dataclass(frozen=True)
class Pool:
    """Rows of one `InputFormat`, each with a hash of its content."""

    stores: tuple[Rows, ...]
    store_of: np.ndarray
    row_of: np.ndarray
    keys: np.ndarray
    originals: "Pool | None" = None
    """The same items as the user gave them. See `on_items`."""

    @classmethod
    def of(cls, rows: Rows, keys: np.ndarray) -> "Pool":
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
        originals = None if self.originals is None else self.originals.select(index)
        places = self.store_of[index], self.row_of[index]
        return Pool(self.stores, *places, self.keys[index], originals)

    def made_from(self, items: Items) -> "Pool":
        return replace(self, originals=Pool.of(_Mapped(items), self.keys))

    def on_items(self, function: Callable[[Items], np.ndarray]) -> np.ndarray:
        """A row of results for each row, from the items that the rows were made from."""
        assert self.originals is not None
        stores = (replace(cast(_Mapped, one), function=function) for one in self.originals.stores)
        return replace(self.originals, stores=tuple(stores)).take(slice(None))

    def take(self, index: np.ndarray | slice) -> np.ndarray:
        store_of, row_of = self.store_of[index], self.row_of[index]
        if len(self.stores) == 1 or not len(row_of):
            return self.stores[0][row_of]
        parts = [self.stores[store][row_of[store_of == store]] for store in np.unique(store_of)]
        return np.concatenate(parts)[np.argsort(np.argsort(store_of, kind="stable"))]


def blocks(count: int, size: int) -> Iterator[np.ndarray]:
    for start in range(0, count, size):
        yield np.arange(start, min(start + size, count))


# The rows of an input, and what becomes of the items that cannot be read.

MAX_UNREADABLE_SHARE = 0.1
UNREADABLE_ALWAYS_ALLOWED = 3

Failures = dict[int, str]
"""Why the item at each position cannot be read."""


@dataclass(frozen=True)
class Prepared:
    """The readable items of an input, in its own order."""

    items: Items
    pool: Pool
    skipped: dict[str, str]

    @classmethod
    def of(cls, items: Items, pool: Pool, failures: Failures) -> "Prepared":
        """`pool` has a row for every item, readable or not."""
        pool = pool.made_from(items)
        if not failures:
            return cls(items, pool, {})
        kept = np.delete(np.arange(len(items)), list(failures))
        skipped = {str(items.ids[position]): reason for position, reason in failures.items()}
        return cls(items.select(kept), pool.select(kept), skipped)

    @property
    def ids(self) -> np.ndarray:
        return self.items.ids


def report_unreadable(items: Items, failures: Failures, noun: str, strict: bool) -> None:
    """With `strict`, many unreadable items are an error instead of a warning."""
    if not failures:
        return
    named = "; ".join(f"{items.ids[place]} ({why})" for place, why in list(failures.items())[:10])
    summary = f"{len(failures)} of {len(items)} {noun} in {items.name} cannot be read: {named}"
    allowed = max(UNREADABLE_ALWAYS_ALLOWED, MAX_UNREADABLE_SHARE * len(items))
    if len(failures) == len(items) or (strict and len(failures) > allowed):
        raise AcclimateError(f"{summary}. That is too many to skip; mend or remove them.")
    warn(f"{summary}. Skipping them.")


NAMED = 10


def warn_about(items: Items, details: Mapping[int, str], problem: str, outcome: str) -> None:
    """`problem` completes "3 of 600 ..."."""
    if details:
        named = "; ".join(f"{items.ids[at]} ({why})" for at, why in list(details.items())[:NAMED])
        more = f" and {len(details) - NAMED:,} more" if len(details) > NAMED else ""
        warn(f"{len(details):,} of {len(items):,} {problem}: {named}{more}. {outcome}")
