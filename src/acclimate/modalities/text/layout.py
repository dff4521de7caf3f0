"""How a text model wants its inputs: a row of token numbers, then any other columns."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from acclimate.data.tables import is_among
from acclimate.modalities.tables import vectors
from acclimate.modalities.tables.columns import TableFormat
from acclimate.modalities.text.sentences import SentenceModel
from acclimate.modalities.text.tokens import ROW_TOKENS
from acclimate.modalities.text.views import make_view
from acclimate.models.architecture import Architecture
from acclimate.models.formats import InputFormat
from acclimate.models.views import View, Views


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
