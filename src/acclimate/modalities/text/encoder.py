"""A text's features: a sentence embedding, TF-IDF and the other columns, side by side."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # Its parts load on first use.
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.compute import numpy_generator
from acclimate.data.domains import Domains
from acclimate.data.items import Pool
from acclimate.modalities.base import Export
from acclimate.modalities.tables.export import column_notes
from acclimate.modalities.tables.graph import raw_columns
from acclimate.modalities.text.formats import TextFormat, split_rows
from acclimate.modalities.text.sentences import ROW_TOKENS, SentenceEncoder, unpack
from acclimate.models.formats import Architecture, vector_flops
from acclimate.models.networks.backbones import vector_encoder
from acclimate.models.networks.network import Network, TwoPartEncoder

# TF-IDF of tokens and token pairs, reduced to a dense vector by a fitted projection.

MOST_TERMS = 30_000
PAIR_BASE = 1_048_583
"""A prime above any token number: the pair (a, b) is the term a * PAIR_BASE + b."""
BUCKETS_PER_TERM = 32
POWER_ITERATIONS = 4


class TfIdf(nn.Module):
    """From (N, L) tokens to (N, width) unit vectors. A term counts once in each text.

    Terms are found by hashing, which ONNX can express. Slot 0 stands for all unknown ones.
    """

    slots: Tensor
    terms: Tensor
    projection: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("slots", torch.zeros(1, dtype=torch.int32))
        self.register_buffer("terms", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("projection", torch.zeros(1, width))

    def _load_from_state_dict(self, saved: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Only the saved weights know how many terms there are."""
        for name, buffer in list(self.named_buffers()):
            if prefix + name in saved:
                setattr(self, name, buffer.new_zeros(len(saved[prefix + name]), *buffer.shape[1:]))
        super()._load_from_state_dict(saved, prefix, *rest)

    def fit(self, texts: Sequence[np.ndarray]) -> None:
        """`texts` are unpadded tokens."""
        terms, matrix = _term_matrix(texts)
        if not len(terms):
            return
        weights = (1 + np.log((1 + len(texts)) / (1 + matrix.sum(0)))).astype(np.float32)
        matrix = matrix * weights
        lengths = np.sqrt(matrix.power(2).sum(1)).clip(1)
        axes = _leading_axes((matrix / lengths[:, None]).tocsr(), self.projection.shape[1])
        slots = np.zeros(BUCKETS_PER_TERM * len(terms) + 1, np.int32)
        # Of terms that share a bucket, one in sixty or so, the commonest keeps it.
        buckets, first = np.unique(terms % len(slots), return_index=True)
        slots[buckets] = first + 1
        self.slots, self.terms = torch.from_numpy(slots), F.pad(torch.from_numpy(terms), (1, 0))
        self.projection = F.pad(torch.from_numpy(axes * weights[:, None]).float(), (0, 0, 1, 0))

    def forward(self, tokens: Tensor) -> Tensor:
        terms = torch.cat([tokens, F.pad(tokens, (1, 0))[:, :-1] * PAIR_BASE + tokens], 1)
        slots = self.slots[terms % len(self.slots)].long()
        slots = (slots * (self.terms[slots] == terms)).sort(1).values
        slots = slots * (slots != F.pad(slots, (1, 0))[:, :-1])
        if torch.compiler.is_exporting():  # A bag would become a slow loop.
            return F.normalize(self.projection[slots].sum(1))
        return F.normalize(F.embedding_bag(slots, self.projection, mode="sum", padding_idx=0))


def _term_matrix(texts: Sequence[np.ndarray]) -> tuple[np.ndarray, "scipy.sparse.csr_array"]:
    """The commonest repeated terms, and which texts hold each."""
    held = [
        np.unique(np.concatenate([tokens, tokens[:-1].astype(np.int64) * PAIR_BASE + tokens[1:]]))
        for tokens in texts
    ]
    terms, places, counts = np.unique(np.concatenate(held), return_inverse=True, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[: min(MOST_TERMS, np.count_nonzero(counts > 1))]
    starts = np.cumsum([0, *map(len, held)])
    matrix = scipy.sparse.csr_array(
        (np.ones(len(places), np.float32), places, starts), (len(held), len(terms))
    )
    return terms[kept], matrix[:, kept]


def _leading_axes(matrix: "scipy.sparse.csr_array", width: int) -> np.ndarray:
    """(terms, width): the leading singular vectors, found by subspace iteration, then mixed.

    Mixing gives every feature about the same variance. A head that standardises its features
    then keeps TF-IDF's geometry, and does not magnify the weakest directions.
    """
    generator, rank = numpy_generator("tf-idf"), min(width, *matrix.shape)
    basis = generator.standard_normal((matrix.shape[0], rank), np.float32)
    for _ in range(POWER_ITERATIONS):
        basis = scipy.linalg.qr(matrix @ (matrix.T @ basis), mode="economic")[0]
    squares, turn = scipy.linalg.eigh((basis.T @ (matrix @ (matrix.T @ basis))).astype(np.float64))
    real = squares > 1e-5 * squares.max()
    mixing = scipy.linalg.qr(generator.standard_normal((width, real.sum())), mode="economic")[0]
    return matrix.T @ (basis @ (turn[:, real] / np.sqrt(squares[real]) @ mixing.T).astype("f"))


# A text's features: a sentence embedding, TF-IDF and the other columns, side by side.

FITTED_TEXTS = 4000
"""Of each domain."""
TEXT_TO_COLUMNS = 3
"""A head penalises every feature alike, so a few columns would be lost among hundreds of text
features. They are repeated until the text has only this many features for each of theirs."""


def _top(architecture: Architecture) -> Architecture:
    options = {key: size for key, size in architecture.options.items() if key != "tfidf_width"}
    return Architecture(library="acclimate", name="mlp" if options else "none", options=options)


def flops(architecture: Architecture, layout: TextFormat) -> float:
    tokens, width = layout.typical_tokens, architecture.options["tfidf_width"]
    sentence = layout.sentences.flops(tokens) if layout.sentences else 0
    return sentence + vector_flops(_top(architecture), width + layout.column_width)


def _distinct_tokens(pool: Pool) -> list[np.ndarray]:
    """Sampled by content, so that neither order nor copies matter."""
    rows = pool.take(np.unique(pool.keys, return_index=True)[1][:FITTED_TEXTS])[:, :ROW_TOKENS]
    return [row[row > 0].astype(np.int64) for row in rows]


class TextEncoder(TwoPartEncoder):
    def __init__(
        self, architecture: Architecture, layout: TextFormat, sentences: SentenceEncoder | None
    ) -> None:
        super().__init__()
        tfidf_width, columns = architecture.options["tfidf_width"], layout.column_width
        self.costly, self.described = sentences, layout.sentences
        self.costly_width = sentences.network.config.hidden_size if sentences else 0
        self.tfidf = TfIdf(tfidf_width) if tfidf_width else None
        text_width = self.costly_width + tfidf_width
        self.copies = max(1, text_width // (TEXT_TO_COLUMNS * max(1, columns)))
        self.top = vector_encoder(_top(architecture), text_width + self.copies * columns)

    def fit(self, domains: Domains) -> None:
        if self.costly:
            _ = self.costly_digest  # Now, so that every copy of the model inherits it.
        if self.tfidf:
            self.tfidf.fit(_distinct_tokens(domains.source.pool) + _distinct_tokens(domains.target))

    def costly_settings(self) -> str:
        assert self.described
        return self.described.model_dump_json(exclude={"max_tokens"})

    def costly_inputs(self, inputs: Tensor) -> Tensor:
        assert self.described
        return split_rows(inputs)[0][:, : self.described.max_tokens].long()

    def finish(self, inputs: Tensor, costly: Tensor | None) -> Tensor:
        tokens, columns = split_rows(inputs)
        return self.join(costly, tokens.long(), columns)

    def join(self, embedded: Tensor | None, tokens: Tensor, columns: Tensor | None) -> Tensor:
        """Every feature comes out on a scale of about 1."""
        vectors = [embedded, self.tfidf(tokens) if self.tfidf else None]
        blocks = [vector * vector.shape[1] ** 0.5 for vector in vectors if vector is not None]
        if columns is not None:
            blocks.append(columns.repeat(1, self.copies))
        features: Tensor = self.top(torch.cat(blocks, 1))
        return features


# The exported form of a text model: from a tokenizer's output, with that tokenizer beside it.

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
        table=layout.table,
    )
