"""TF-IDF of tokens and token pairs, reduced to a dense vector by a fitted projection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # Its parts load on first use.
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from acclimate.runtime.seeding import numpy_generator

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
