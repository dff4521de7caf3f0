"""Text as a model takes it: a row of token numbers, then any other columns."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.console import warn
from acclimate.data import table_files
from acclimate.data.items import Failures, Items, Pool, row_keys
from acclimate.data.tables import find_column, is_among, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.files import LazyRows, Unreadable, as_objects, decode_each
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.tables.encoding import match_columns
from acclimate.modalities.text.reader import free_text_columns, strings
from acclimate.modalities.text.sentences import ROW_TOKENS, SentenceModel, tokenise
from acclimate.models.formats import Architecture, InputFormat, View, Views

# Views of token rows: a span of the text, with words dropped or borrowed from other texts.

CROP_AREA, CUTOUT = 0.3, 0.3
"""Unless the recipe says otherwise: the shortest span, and the share of tokens dropped."""
LOCAL_AREA = 0.1


def _span(tokens: Tensor, shortest: float, longest: float) -> Tensor:
    """Blank all but one span of each text, whose share of the text lies between the bounds."""
    lengths = (tokens > 0).sum(1, keepdim=True)
    share, offset = torch.rand(2, len(tokens), 1, device=tokens.device)
    sizes = (lengths * (shortest + (longest - shortest) * share)).ceil()
    starts = (offset * (lengths - sizes + 1)).floor()
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return tokens * ((places >= starts) & (places < starts + sizes))


def _borrow(tokens: Tensor, share: float) -> Tensor:
    """Replace a share of the tokens by tokens from anywhere in the batch."""
    present = tokens > 0
    if not present.any():
        return tokens
    donors = tokens[present]
    borrowed = donors[torch.randint(len(donors), tokens.shape, device=tokens.device)]
    return torch.where(present & (torch.rand_like(tokens) < share), borrowed, tokens)


def _drop(tokens: Tensor, share: float) -> Tensor:
    """Drop a share of the tokens. The gaps are closed, and no text is left empty."""
    draws = torch.rand_like(tokens) * (tokens > 0)
    kept = (tokens > 0) & ((draws >= share) | (draws == draws.amax(1, keepdim=True)))
    return (tokens * kept).gather(1, (~kept).byte().argsort(dim=1, stable=True))


def make_view(tokens: Tensor, view: View, views: Views) -> Tensor:
    """Return one view of each text. `tokens` is float (N, L), padded with 0 on the right."""
    if view == "plain":
        return tokens
    cutout = CUTOUT if views.cutout is None else views.cutout
    if view == "weak":
        return _drop(tokens, cutout / 6)
    if view == "strong":
        return _drop(_borrow(tokens, views.swap / 2), cutout)
    shortest = views.crop_area or CROP_AREA
    bounds = (shortest, 1) if view == "contrastive" else (min(LOCAL_AREA, shortest), shortest)
    return _drop(_span(tokens, *bounds), cutout)


# The format


def split_rows(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens, padded no further than the longest text needs, and the other columns."""
    longest = int(inputs[:, :ROW_TOKENS].any(0).sum())
    return inputs[:, : max(1, longest)], inputs[:, ROW_TOKENS:]


class TextFormat(InputFormat):
    """Token numbers are stored plus one, with 0 as padding. float32 holds them exactly."""

    kind: Literal["text"] = "text"
    tokenizer: str = Field(repr=False)
    """As `sentences.pack` gives it."""
    sentences: SentenceModel | None = None
    text_columns: tuple[str, ...] = ()
    """Joined in this order. Empty if the source was not a table."""
    table: TableFormat | None = None
    typical_tokens: float = 0
    """The mean length that the encoder reads, for estimates of time."""

    @property
    def column_width(self) -> int:
        return self.table.shape[0] if self.table else 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (ROW_TOKENS + self.column_width,)

    def columns_read(self, names: Sequence[str]) -> list[str]:
        others = set(self.table.columns_read(names) if self.table else ())
        texts = self.text_columns or (["text"] if is_among("text", names) else names)
        return [name for name in names if name in others or is_among(name, texts)]

    def without_columns(self, names: Collection[str]) -> Self:
        is_left = self.table and not set(self.table.groups) <= set(names)
        table = self.table.without_columns(names) if self.table and is_left else None
        return self.model_copy(update={"table": table})

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        tokens, columns = split_rows(inputs)
        parts = [F.pad(make_view(tokens, view, views), (0, ROW_TOKENS - tokens.shape[1]))]
        parts.append(self.table.make_view(columns, view, views) if self.table else columns)
        return torch.cat(parts, 1)

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return (max(1, self.column_width),)

    def measure_scaling(self, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
        return super().measure_scaling(inputs[:, ROW_TOKENS:]) if self.table else None

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        return torch.cat([inputs[:, :ROW_TOKENS], (inputs[:, ROW_TOKENS:] - mean) / deviation], 1)

    def batch_size(self, device: torch.device) -> int:
        """A sentence encoder's are small on a CPU, where padding costs as much as text."""
        if not self.sentences:
            return 256
        return 8 if device.type == "cpu" else 64

    def in_batch_order(
        self, positions: np.ndarray, take: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        lengths = np.count_nonzero(take(positions)[:, :ROW_TOKENS], axis=1)
        return positions[np.argsort(lengths, kind="stable")]

    @property
    def groups(self) -> dict[str, slice]:
        spans = self.table.groups if self.table else {}
        return {name: slice(ROW_TOKENS + s.start, ROW_TOKENS + s.stop) for name, s in spans.items()}

    def pool(self, texts: Sequence[str], columns: np.ndarray) -> Pool:
        """Return the rows of texts and their encoded columns, which are padded only when taken."""
        tokens = tokenise(self.tokenizer, texts)

        def take(index: np.ndarray) -> np.ndarray:
            rows = np.zeros((len(index), *self.shape), np.float32)
            for row, position in zip(rows, index, strict=True):
                row[: len(tokens[position])] = tokens[position]
            rows[:, ROW_TOKENS:] = columns[index]
            return rows

        return Pool.of(LazyRows(len(tokens), take), text_keys(texts, columns))


def text_keys(texts: Sequence[str], columns: np.ndarray) -> np.ndarray:
    return row_keys(pd.DataFrame(columns).assign(text=as_objects(texts)))


# The string of each item, whether it came as a file, in a list or in a table's columns

MOST_CHARACTERS = 16 * ROW_TOKENS
"""More than a row's tokens span, so that a huge text is cut before it costs anything."""


def _read_files(items: Items) -> tuple[list[str], Failures]:
    guessed: dict[Path, str] = {}

    def read(path: Path) -> str:
        try:
            with path.open("rb") as file:
                content = file.read(4 * MOST_CHARACTERS)
        except OSError as error:
            raise Unreadable(error.strerror) from error
        encoding = table_files.encoding_of(content, items.encoding)
        if not (encoding and (text := content.decode(encoding, "replace")).strip()):
            raise Unreadable("it is empty" if encoding or not content else "it is not text")
        if table_files.is_guess(encoding, items.encoding):
            guessed[path] = text
        return text

    texts, failures = decode_each(items, np.arange(len(items)), read, "")
    if paths := sorted(guessed):
        words = table_files.telling_words(" ".join(guessed[path] for path in paths[:100]))
        warn(
            f"Files in {items.name} are not UTF-8, so their encoding is a guess: "
            f"{listing([path.name for path in paths], 3)}. They have {words}. {table_files.ADVICE}"
        )
    return texts, failures


def _text_columns(frame: pd.DataFrame, of_source: Sequence[str], table: str) -> list[str]:
    """Return the columns of a table that match the source's, which may have had no names."""
    if frame.shape[1] == 1 and len(of_source) <= 1:
        return list(frame.columns)
    if of_source:
        return list(match_columns(frame, list(of_source), table).values())
    found = [named] if (named := find_column(frame, "text")) else free_text_columns(frame)
    if len(found) != 1:
        raise AcclimateError(
            f"Cannot tell which column of {table} holds the text; it has "
            f"{listing(frame.columns)}. Name that column 'text'."
        )
    return found


def texts_of(items: Items, columns: Sequence[str]) -> tuple[list[str], Failures]:
    """Return each item's text, empty if its file fails. `columns` are the source's text columns."""
    content, failures = items.content, Failures()
    if isinstance(content, list):
        texts, failures = _read_files(items)
    elif isinstance(content, pd.DataFrame):
        cells = [strings(content[name]) for name in _text_columns(content, columns, items.name)]
        texts = ["\n".join(parts) for parts in zip(*cells, strict=True)]
    else:
        texts = strings(pd.Series(content, dtype=object))
    return [text.replace("\r\n", "\n").strip()[:MOST_CHARACTERS] for text in texts], failures
