"""Text as a model takes it, and its encoder.

A row holds token numbers, then any other columns. The features are a sentence embedding, TF-IDF
and those columns, side by side.
"""

import copy
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use.
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from acclimate.compute import numpy_generator
from acclimate.data.domains import Domains
from acclimate.data.items import Pool, row_keys
from acclimate.data.tables import is_among
from acclimate.modalities.base import Encoders, Export
from acclimate.modalities.files import LazyRows, as_objects
from acclimate.modalities.tables.cells import TableFormat
from acclimate.modalities.text import sentences
from acclimate.modalities.text.reader import ROW_TOKENS
from acclimate.modalities.text.sentences import SentenceEncoder, SentenceModel
from acclimate.models.formats import Architecture, InputFormat, View, Views, vector_flops
from acclimate.models.model import Encoder
from acclimate.models.networks.hardware import ItemCost
from acclimate.models.networks.network import Backbone, Network, TwoPartEncoder, vector_encoder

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
    """They are joined in this order. Empty if the source was not a table."""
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
        if view == "plain":
            return inputs
        tokens, columns = split_rows(inputs)
        tokens = F.pad(make_view(tokens, view, views), (0, ROW_TOKENS - tokens.shape[1]))
        columns = self.table.make_view(columns, view, views) if self.table else columns
        return torch.cat([tokens, columns], 1)

    @property
    def scaling_shape(self) -> tuple[int, ...]:
        return (max(1, self.column_width),)

    def measure_scaling(self, inputs: Tensor) -> tuple[Tensor, Tensor] | None:
        return super().measure_scaling(inputs[:, ROW_TOKENS:]) if self.table else None

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        if architecture.checkpoint and self.sentences:
            return split_rows(inputs)[0][:, : self.sentences.max_tokens].long()
        return torch.cat([inputs[:, :ROW_TOKENS], (inputs[:, ROW_TOKENS:] - mean) / deviation], 1)

    def batch_size(self, device: torch.device) -> int:
        """Keep a sentence encoder's batches small on a CPU, where padding takes as long as text."""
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

    def pool(self, texts: list[str], columns: np.ndarray) -> Pool:
        """Return the rows of texts and their encoded columns, which are padded only when taken."""
        tokens = sentences.tokenise(self.tokenizer, texts)

        def take(index: np.ndarray) -> np.ndarray:
            rows = np.zeros((len(index), *self.shape), np.float32)
            for row, position in zip(rows, index, strict=True):
                row[: len(tokens[position])] = tokens[position]
            rows[:, ROW_TOKENS:] = columns[index]
            return rows

        return Pool.of(LazyRows(len(tokens), take), text_keys(texts, columns))


def text_keys(texts: Sequence[str], columns: np.ndarray) -> np.ndarray:
    """Return a hash of each item's text and other columns."""
    return row_keys(pd.DataFrame(columns).assign(text=as_objects(texts)))


# TF-IDF of tokens and token pairs, reduced to a dense vector by a fitted projection.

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
        """Resize the buffers first, since only the saved weights know the number of terms."""
        for name, buffer in list(self.named_buffers()):
            if prefix + name in saved:
                setattr(self, name, buffer.new_zeros(len(saved[prefix + name]), *buffer.shape[1:]))
        super()._load_from_state_dict(saved, prefix, *rest)

    def fit(self, texts: Sequence[np.ndarray]) -> None:
        """Learn the terms and their projection from unpadded int64 tokens."""
        terms, matrix = _term_matrix(texts)
        if not len(terms):
            return
        weights = (1 + np.log((1 + len(texts)) / (1 + matrix.sum(0)))).astype(np.float32)
        matrix = matrix * weights
        lengths = np.sqrt(matrix.power(2).sum(1)).clip(1)
        axes = _mixed_axes((matrix / lengths[:, None]).tocsr(), self.projection.shape[1])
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
        if torch.compiler.is_exporting():  # In ONNX, `embedding_bag` would become a slow loop.
            return F.normalize(self.projection[slots].sum(1))
        return F.normalize(F.embedding_bag(slots, self.projection, mode="sum", padding_idx=0))


def _term_matrix(texts: Sequence[np.ndarray]) -> tuple[np.ndarray, "scipy.sparse.csr_array"]:
    """Return the commonest repeated terms, and which texts hold each."""
    held = [
        np.unique(np.concatenate([tokens, tokens[:-1] * PAIR_BASE + tokens[1:]]))
        for tokens in texts
    ]
    terms, places, counts = np.unique(np.concatenate(held), return_inverse=True, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[: min(sentences.VOCABULARY, (counts > 1).sum())]
    ones, starts = np.ones(len(places), np.float32), np.cumsum([0, *map(len, held)])
    matrix = scipy.sparse.csr_array((ones, places, starts), (len(held), len(terms)))
    return terms[kept], matrix[:, kept]


def _mixed_axes(matrix: "scipy.sparse.csr_array", width: int) -> np.ndarray:
    """Return the leading singular vectors, mixed at random, as (terms, width).

    Mixing gives every feature about the same variance. A head that standardises its features
    then keeps TF-IDF's geometry, and does not magnify the weakest directions.

    This is subspace iteration on the texts' side alone. scikit-learn's `randomized_svd` factorises
    the far longer side of the terms too, which takes twice as long.
    """
    generator, rank = numpy_generator("tf-idf"), min(width, *matrix.shape)
    basis = generator.standard_normal((matrix.shape[0], rank), np.float32)
    for _ in range(POWER_ITERATIONS):
        basis = scipy.linalg.qr(matrix @ (matrix.T @ basis), mode="economic")[0]
    squares, turn = scipy.linalg.eigh((basis.T @ (matrix @ (matrix.T @ basis))).astype(np.float64))
    real = squares > 1e-5 * squares.max()
    mixing = scipy.linalg.qr(generator.standard_normal((width, real.sum())), mode="economic")[0]
    return matrix.T @ (basis @ (turn[:, real] / np.sqrt(squares[real]) @ mixing.T).astype("f"))


# The whole encoder

FITTED_TEXTS = 4000
"""The tokenizer and TF-IDF are fitted on at most this many texts of each domain."""
TEXT_TO_COLUMNS = 3
"""A head penalises every feature alike, so a few columns would be lost among hundreds of text
features. They are repeated until the text has only this many features for each of theirs."""


def _top(architecture: Architecture) -> Architecture:
    """Return the architecture of what follows the joined features: an MLP, or nothing."""
    options = {key: size for key, size in architecture.options.items() if key != "tfidf_width"}
    return Architecture(library="acclimate", name="mlp" if options else "none", options=options)


def _distinct_tokens(pool: Pool) -> list[np.ndarray]:
    """Return unpadded texts, sampled by content so that neither order nor copies matter."""
    rows = pool.take(np.unique(pool.keys, return_index=True)[1][:FITTED_TEXTS])[:, :ROW_TOKENS]
    return [row[row > 0].astype(np.int64) for row in rows]


class TextEncoder(TwoPartEncoder):
    """Joins a sentence embedding (the costly part), TF-IDF features and the other columns."""

    def __init__(
        self, architecture: Architecture, layout: TextFormat, costly: SentenceEncoder | None
    ) -> None:
        super().__init__()
        tfidf_width, columns = architecture.options["tfidf_width"], layout.column_width
        self.costly, self.described = costly, layout.sentences
        self.costly_width = costly.network.config.hidden_size if costly else 0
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
        """Join the parts, so that every feature comes out on a scale of about 1."""
        vectors = [embedded, self.tfidf(tokens) if self.tfidf else None]
        blocks = [vector * vector.shape[1] ** 0.5 for vector in vectors if vector is not None]
        if columns is not None:
            blocks.append(columns.repeat(1, self.copies))
        return self.top(torch.cat(blocks, 1))


# The exported form of a text model: from a tokenizer's output, with that tokenizer beside it.


class _FromTokens(nn.Module):
    """Takes int64 (N, L) token numbers and their mask, padded on the right, and any columns."""

    def __init__(self, model: Network, described: SentenceModel | None) -> None:
        super().__init__()
        self.model, self.max_tokens = model, described.max_tokens if described else None

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, columns: Tensor | None = None
    ) -> Tensor:
        model, encoder = self.model, self.model.encoder
        # The padding is for a batch of empty texts, which would otherwise have no tokens at all.
        tokens = F.pad((input_ids + 1) * attention_mask, (0, 1))
        if not isinstance(encoder, TextEncoder):  # It is the user's own network.
            return model.head(encoder(tokens[:, : self.max_tokens]))
        embedded = encoder.costly(tokens[:, : self.max_tokens]) if encoder.costly else None
        if columns is not None:
            columns = (columns - model.mean) / model.deviation
        return model.head(encoder.join(embedded, tokens, columns))


FLOPS_PER_TOKEN = 50_000


class TextEncoders(Encoders[TextFormat]):
    def build(self, architecture: Architecture, layout: TextFormat) -> nn.Module:
        if architecture.checkpoint:
            return self.build_classifier(architecture, layout)
        costly = sentences.build(architecture.name, layout.sentences) if layout.sentences else None
        return TextEncoder(architecture, layout, costly)

    def load(self, name: str, architecture: Architecture, layout: TextFormat) -> Backbone:
        assert layout.sentences
        costly, revision = sentences.load_pretrained(name, layout.sentences)
        return Backbone(architecture, TextEncoder(architecture, layout, costly), revision=revision)

    def cost(self, architecture: Architecture, layout: TextFormat) -> ItemCost:
        flops = layout.sentences.flops(layout.typical_tokens) if layout.sentences else 0
        if (width := architecture.options.get("tfidf_width")) is not None:
            flops += vector_flops(_top(architecture), width + layout.column_width)
        return ItemCost(flops, FLOPS_PER_TOKEN * layout.typical_tokens)

    def embed_texts(self, encoder: Encoder, texts: Sequence[str]) -> np.ndarray | None:
        layout = encoder.layout
        assert isinstance(layout, TextFormat)
        if layout.sentences is None:
            return None
        columns = np.zeros((len(texts), layout.column_width), np.float32)
        vectors = encoder.embed(layout.pool(list(texts), columns), "Embedding the classes")
        vectors[:, layout.sentences.width :] = 0  # Keep only the sentence embedding.
        return vectors

    def export(self, model: Network, layout: TextFormat, rows: np.ndarray) -> Export:
        tokens, columns = split_rows(torch.from_numpy(rows))
        tokens = tokens.long()
        inputs = {"input_ids": (tokens - 1).clamp(min=0), "attention_mask": (tokens > 0).long()}
        # Sizes unlike any other, so that the tracer ties none of them to a constant.
        ids = torch.zeros(3, 11, dtype=torch.int64)
        traced = [ids, torch.ones_like(ids)]
        if layout.table:
            inputs["columns"] = columns.contiguous()
            traced.append(torch.zeros(len(ids), layout.column_width))
        tokenizer = copy.copy(sentences.unpack(layout.tokenizer))
        tokenizer.enable_padding()
        notes = {"text_columns": json.dumps(layout.text_columns)}
        beside = {".tokenizer.json": tokenizer.to_str().encode()}
        module, free_axes = _FromTokens(model, layout.sentences), {1: "tokens"}
        return Export(module, inputs, rows, tuple(traced), free_axes, notes, beside, layout.table)
