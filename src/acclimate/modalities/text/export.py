"""The exported form of a text model: from a tokenizer's output, with that tokenizer beside it."""

import copy
import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.deep.network import Network
from acclimate.modalities.base import Export
from acclimate.modalities.tables.export import column_notes
from acclimate.modalities.tables.graph import raw_columns
from acclimate.modalities.text.encoder import TextEncoder
from acclimate.modalities.text.layout import TextFormat, split_rows
from acclimate.modalities.text.tokens import ROW_TOKENS, unpack

TRACED_TEXTS, TRACED_TOKENS = 3, 11


class _FromTokens(nn.Module):
    """int64 (N, L) token numbers and their mask, padded on the right, and any encoded columns."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, columns: Tensor | None = None
    ) -> Tensor:
        encoder, embedded = self.model.encoder, None
        assert isinstance(encoder, TextEncoder)
        # One more column, since a batch of empty texts has none.
        tokens = F.pad((input_ids + 1) * attention_mask, (0, 1))
        if encoder.costly and encoder.described:
            embedded = encoder.costly(tokens[:, : encoder.described.max_tokens])
        if columns is not None:
            columns = (columns - self.model.mean) / self.model.deviation
        scores: Tensor = self.model.head(encoder.join(embedded, tokens, columns))
        return scores


def from_tokens(model: Network, layout: TextFormat, rows: np.ndarray) -> Export:
    tokens = split_rows(torch.from_numpy(rows))[0].long()
    inputs = {"input_ids": (tokens - 1).clamp(min=0), "attention_mask": (tokens > 0).long()}
    traced = [torch.full((TRACED_TEXTS, TRACED_TOKENS), n) for n in (0, 1)]
    front, notes = None, {"text_columns": json.dumps(layout.text_columns)}
    if layout.table:
        front, columns = raw_columns("columns", layout.table, rows[:, ROW_TOKENS:])
        rows, inputs["columns"] = (
            np.hstack([rows[:, :ROW_TOKENS], columns]),
            torch.from_numpy(columns),
        )
        traced.append(torch.zeros(TRACED_TEXTS, layout.column_width))
        notes |= column_notes(layout.table)
    tokenizer = copy.copy(unpack(layout.tokenizer))
    tokenizer.enable_padding()
    return Export(
        _FromTokens(model),
        inputs,
        rows,
        tuple(traced),
        free_axes={1: "tokens"},
        notes=notes,
        beside={".tokenizer.json": tokenizer.to_str().encode()},
        front=front,
    )
