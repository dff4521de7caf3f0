"""How a text model wants its inputs: a row of token numbers, then any other columns."""

from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.console import warn
from acclimate.data import table_files as encodings
from acclimate.data.items import Failures, Items
from acclimate.data.tables import is_among, listing
from acclimate.errors import AcclimateError
from acclimate.modalities.tables import cells as vectors
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.tables.encoding import match_columns
from acclimate.modalities.text.reader import sole_text_column, strings
from acclimate.modalities.text.sentences import MOST_CHARACTERS, ROW_TOKENS, SentenceModel
from acclimate.models.formats import Architecture, InputFormat, View, Views

# Views of token rows: a span of the text, with words dropped or borrowed from other texts.

CROP_AREA, CUTOUT = 0.3, 0.3
"""Unless the recipe says otherwise: the shortest span, and the share of tokens dropped."""
LOCAL_AREA = 0.1


def _span(tokens: Tensor, shortest: float, longest: float) -> Tensor:
    lengths = (tokens > 0).sum(1, keepdim=True)
    share, offset = torch.rand(2, len(tokens), 1, device=tokens.device)
    sizes = (lengths * (shortest + (longest - shortest) * share)).ceil()
    starts = (offset * (lengths - sizes + 1)).floor()
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return tokens * ((places >= starts) & (places < starts + sizes))


def _borrow(tokens: Tensor, share: float) -> Tensor:
    present = tokens > 0
    if not present.any():
        return tokens
    donors = tokens[present]
    borrowed = donors[torch.randint(len(donors), tokens.shape, device=tokens.device)]
    return torch.where(present & (torch.rand_like(tokens) < share), borrowed, tokens)


def _drop(tokens: Tensor, share: float) -> Tensor:
    """The gaps are closed, and no text is left empty."""
    draws = torch.rand_like(tokens) * (tokens > 0)
    kept = (tokens > 0) & ((draws >= share) | (draws == draws.amax(1, keepdim=True)))
    return (tokens * kept).gather(1, (~kept).byte().argsort(dim=1, stable=True))


def make_view(tokens: Tensor, view: View, views: Views) -> Tensor:
    """`tokens` is float (N, L), padded with 0 on the right."""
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


# How a text model wants its inputs: a row of token numbers, then any other columns.


def split_rows(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens, padded no further than the longest text needs, and the other columns."""
    longest = int(inputs[:, :ROW_TOKENS].any(0).sum())
    return inputs[:, : max(1, longest)], inputs[:, ROW_TOKENS:]


class TextFormat(InputFormat):
    """Token numbers are stored plus one, with 0 as padding. float32 holds them exactly."""

    kind: Literal["text"] = "text"
    tokenizer: str = Field(repr=False)
    """As `tokens.pack` gives it."""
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
        texts = self.text_columns or names
        return [name for name in names if name in others or is_among(name, texts)]

    def without_columns(self, names: Collection[str]) -> Self:
        is_left = self.table and not set(self.table.groups) <= set(names)
        table = self.table.without_columns(names) if self.table and is_left else None
        return self.model_copy(update={"table": table})

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        tokens, columns = split_rows(inputs)
        padded = F.pad(make_view(tokens, view, views), (0, ROW_TOKENS - tokens.shape[1]))
        return (
            torch.cat([padded, vectors.make_view(columns, view, views)], 1)
            if self.table
            else padded
        )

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


# The string of each item, whether it came as a file, in a list or in a table's columns.


def _read_files(paths: list[Path], name: str, stated: str | None) -> tuple[list[str], Failures]:
    texts, failures, guessed = [""] * len(paths), Failures(), {}
    for place, path in enumerate(paths):
        try:
            with path.open("rb") as file:
                content = file.read(4 * MOST_CHARACTERS)
        except OSError as error:
            failures[place] = str(error.strerror)
            continue
        encoding = encodings.encoding_of(content, stated)
        texts[place] = content.decode(encoding, "replace") if encoding else ""
        if not texts[place].strip():
            failures[place] = "it is empty" if encoding or not content else "it is not text"
        elif encodings.is_guess(str(encoding), stated):
            guessed[path.name] = texts[place]
    if guessed:
        words = encodings.telling_words(" ".join(islice(guessed.values(), 100)))
        warn(
            f"Files in {name} are not UTF-8, so their encoding is a guess: {listing(guessed, 3)}. "
            f"They have {words}. {encodings.ADVICE}"
        )
    return texts, failures


def _joined_columns(frame: pd.DataFrame, columns: Sequence[str], table: str) -> list[str]:
    if not columns or (len(columns) == 1 == frame.shape[1]):
        names = [sole_text_column(frame, table)]
    else:
        names = list(match_columns(frame, list(columns), table).values())
    return ["\n".join(parts) for parts in zip(*(strings(frame[n]) for n in names), strict=True)]


def texts_of(items: Items, columns: Sequence[str]) -> tuple[list[str], Failures]:
    """`columns` are the source's text columns. A file that fails gives an empty string."""
    failures: Failures = {}
    if isinstance(items.content, list):
        texts, failures = _read_files(items.content, items.name, items.encoding)
    elif isinstance(items.content, pd.DataFrame):
        texts = _joined_columns(items.content, columns, items.name)
    else:
        texts = strings(pd.Series(items.content, dtype=object))
    return [text.replace("\r\n", "\n").strip()[:MOST_CHARACTERS] for text in texts], failures


def report_empty(items: Items, texts: list[str], failures: Failures) -> None:
    """Empty rows are kept, so that results stay in step with the user's rows."""
    empty = [place for place, text in enumerate(texts) if not text and place not in failures]
    if len(empty) == len(texts):
        raise AcclimateError(f"Every text in {items.name} is empty: ids {listing(items.ids)}.")
    if empty:
        ids = np.asarray(items.ids)[empty]
        warn(
            f"{len(empty)} of {len(items)} texts in {items.name} are empty: ids "
            f"{listing(ids, 10)}. They are kept, but any prediction for them is only a guess."
        )
