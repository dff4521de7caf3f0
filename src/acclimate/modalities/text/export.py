"""The exported form of a text model: from a tokenizer's output, with that tokenizer beside it."""

import copy
import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.modalities.base import Export
from acclimate.modalities.text.encoder import TextEncoder
from acclimate.modalities.text.layout import TextFormat, split_rows
from acclimate.modalities.text.tokens import unpack
from acclimate.models.model import Model

TRACED_TEXTS, TRACED_TOKENS = 3, 11


class _FromTokens(nn.Module):
    """int64 (N, L) token numbers and their mask, padded on the right."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        encoder, embedded = self.model.encoder, None
        assert isinstance(encoder, TextEncoder)
        # One more column, since a batch of empty texts has none.
        tokens = F.pad((input_ids + 1) * attention_mask, (0, 1))
        if encoder.costly and encoder.described:
            embedded = encoder.costly(tokens[:, : encoder.described.max_tokens])
        probabilities: Tensor = self.model.head(encoder.join(embedded, tokens, None)).softmax(1)
        return probabilities


def from_tokens(model: Model, layout: TextFormat, rows: np.ndarray) -> Export:
    if layout.table:
        raise AcclimateError(
            "ONNX export does not take text beside other columns. Ship the run's folder and use "
            "acclimate.load."
        )
    tokens = split_rows(torch.from_numpy(rows))[0].long()
    inputs = {"input_ids": (tokens - 1).clamp(min=0), "attention_mask": (tokens > 0).long()}
    traced = [torch.full((TRACED_TEXTS, TRACED_TOKENS), n) for n in (0, 1)]
    tokenizer = copy.copy(unpack(layout.tokenizer))
    tokenizer.enable_padding()
    return Export(
        _FromTokens(model),
        inputs,
        rows,
        tuple(traced),
        free_axes={1: "tokens"},
        notes={"text_columns": json.dumps(layout.text_columns)},
        beside={".tokenizer.json": tokenizer.to_str().encode()},
    )
