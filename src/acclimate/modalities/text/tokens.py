"""Tokenizers, stored inside a model's description, and the rows that they make."""

import base64
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from acclimate.data.pool import blocks
from acclimate.errors import AcclimateError

ROW_TOKENS = 1024
"""As much of a text as any part of a model reads."""
MOST_CHARACTERS = 16 * ROW_TOKENS
"""More than those tokens span, so that a huge text is cut before it costs anything."""
LEARNT_VOCABULARY = 30_000


def pack(tokenizer: Tokenizer) -> str:
    """It will give a text's own tokens only: an encoder adds the markers that it expects."""
    tokenizer.no_padding()
    tokenizer.enable_truncation(ROW_TOKENS)
    tokenizer.post_processor = None
    return base64.b64encode(zlib.compress(tokenizer.to_str().encode(), 1)).decode()


@lru_cache(1)
def unpack(packed: str) -> Tokenizer:
    try:
        return Tokenizer.from_str(zlib.decompress(base64.b64decode(packed)).decode())
    except Exception as error:  # The library raises the bare type.
        raise AcclimateError("The tokenizer in model.json is damaged.") from error


def learn_tokenizer(texts: Sequence[str]) -> Tokenizer:
    """Byte-pair encoding keeps repeated words whole, and suits scripts without spaces."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=LEARNT_VOCABULARY, min_frequency=2, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def tokenise(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[np.ndarray]:
    """Each text's token numbers plus one, since 0 pads a row."""
    for index in blocks(len(texts), 512):
        for encoded in tokenizer.encode_batch_fast([texts[place] for place in index]):
            yield np.array(encoded.ids, np.int32) + 1


class TokenRows:
    """Kept unpadded, as most texts are far shorter than a row."""

    def __init__(self, tokens: list[np.ndarray], columns: np.ndarray) -> None:
        self.tokens, self.columns = tokens, columns

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: np.ndarray, /) -> np.ndarray:
        rows = np.zeros((len(index), ROW_TOKENS + self.columns.shape[1]), np.float32)
        for row, position in zip(rows, index, strict=True):
            row[: len(self.tokens[position])] = self.tokens[position]
        rows[:, ROW_TOKENS:] = self.columns[index]
        return rows
