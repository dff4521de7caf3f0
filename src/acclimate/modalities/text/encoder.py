"""A text's features: a sentence embedding, TF-IDF and the other columns, side by side."""

import numpy as np
import torch
from torch import Tensor

from acclimate.data.domains import Domains
from acclimate.data.pool import Pool
from acclimate.deep.backbones import vector_encoder
from acclimate.deep.two_part import TwoPartEncoder
from acclimate.modalities.text.layout import TextFormat, split_rows
from acclimate.modalities.text.sentences import SentenceEncoder
from acclimate.modalities.text.tfidf import TfIdf
from acclimate.modalities.text.tokens import ROW_TOKENS
from acclimate.models.architecture import Architecture, vector_flops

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
