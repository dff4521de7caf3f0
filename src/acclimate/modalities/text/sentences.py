"""Tokenizers, and pretrained sentence encoders by hub name or from a folder."""

import base64
import copy
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.extras import has, install_command
from acclimate.modalities import pretrained
from acclimate.modalities.files import BLOCK
from acclimate.modalities.text.reader import ROW_TOKENS
from acclimate.models.formats import Architecture
from acclimate.models.networks import hub
from acclimate.models.networks.network import SequenceEncoder
from acclimate.settings import Settings

# Tokenizers, which are stored as strings inside a model's description

VOCABULARY = 30_000
"""The most tokens, and the most terms of TF-IDF, that are learned from a run's texts."""


def pack(tokenizer: Tokenizer) -> str:
    """Return the tokenizer as a string. It will add no markers, since the encoder does that."""
    tokenizer.no_padding()
    tokenizer.enable_truncation(ROW_TOKENS)
    tokenizer.post_processor = None
    return base64.b64encode(zlib.compress(tokenizer.to_str().encode(), 1)).decode()


@lru_cache(1)
def unpack(packed: str) -> Tokenizer:
    """Return the tokenizer that `pack` turned into a string."""
    try:
        return Tokenizer.from_str(zlib.decompress(base64.b64decode(packed)).decode())
    except Exception as error:  # The library raises the bare type.
        raise AcclimateError("The tokenizer in model.json is damaged.") from error


def learn_tokenizer(texts: Sequence[str]) -> str:
    """Learn and pack byte-pair encoding, which keeps common words whole and needs no spaces."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.BertNormalizer(strip_accents=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, min_frequency=2, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return pack(tokenizer)


def tokenise(packed: str, texts: list[str]) -> list[np.ndarray]:
    """Return each text's token numbers plus one, since 0 pads a row."""
    parts = (texts[start : start + BLOCK] for start in range(0, len(texts), BLOCK))
    encoded = (text for part in parts for text in unpack(packed).encode_batch_fast(part))
    return [np.array(text.ids, np.int32) + 1 for text in encoded]


# Describing a sentence encoder, as sentence-transformers would read its files

FILES, POOLING = ("config.json", "tokenizer.json"), "1_Pooling/config.json"
STATED_LENGTHS = {
    "sentence_bert_config.json": "max_seq_length",
    "tokenizer_config.json": "model_max_length",
}
"""The files and keys where sentence-transformers looks, in its order."""
Pooling = Literal["mean", "first", "last", "max"]
POOLING_MODES: dict[str, Pooling] = {"cls": "first", "lasttoken": "last", "max": "max"}
"""The keys are the names that sentence-transformers uses."""


class SentenceModel(Settings):
    """A sentence encoder as it is stored in a format: all but the weights."""

    config: dict[str, Any]
    opening: tuple[int, ...]
    """The tokens that go before a text: a start marker, and any prompt."""
    closing: tuple[int, ...]
    pooling: Pooling
    max_tokens: int
    """The most tokens of a text that are read, not counting the opening and closing ones."""

    def _size(self, *keys: str) -> int:
        return int(next((self.config[key] for key in keys if self.config.get(key)), 0))

    @property
    def width(self) -> int:
        return self._size("hidden_size", "dim")

    def flops(self, tokens: float) -> float:
        """Estimate the operations for a text of so many tokens, not counting its markers."""
        width = self.width
        inner = self._size("intermediate_size", "hidden_dim") or 4 * width
        length = tokens + len(self.opening) + len(self.closing)
        per_token = 8 * width**2 + 4 * width * inner + 4 * width * length
        return self._size("num_hidden_layers", "n_layers") * length * per_token


@dataclass(frozen=True)
class Description:
    """What a sentence encoder's small files say about it."""

    model: SentenceModel
    """Its `max_tokens` is the most that the encoder can read."""
    tokenizer: str
    """As `pack` gives it."""
    trained_tokens: int
    """How many tokens of a text its makers say it should read."""


def _require_transformers(name: str) -> None:
    if not has("dinov2"):  # The extra for text holds transformers too, but TF-IDF does without.
        raise AcclimateError(
            f"The encoder {name} needs transformers. Run: {install_command('text')}"
        )


def is_e5(name: str) -> bool:
    """Return whether a folder or a hub name belongs to the E5 family of encoders.

    They were trained with a prompt and a low temperature, and their files state neither.
    """
    return "e5" in re.split("[-_]", Path(name.partition("@")[0]).name.lower())


def _prompt(name: str, found: hub.Snapshot) -> str:
    """Return the words that the encoder expects before each text, if any."""
    settings = found.read_optional_json("config_sentence_transformers.json")
    if stated := (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        return str(stated).strip()
    return "query:" if is_e5(name) else ""


def _pooling(found: hub.Snapshot, config: dict[str, Any], is_between_markers: bool) -> Pooling:
    """Return the pooling that the encoder was trained with."""
    stated = found.read_optional_json(POOLING)
    for mode, pooling in POOLING_MODES.items():
        flags = (value for key, value in stated.items() if key.startswith(f"pooling_mode_{mode}"))
        if any(flags) or stated.get("pooling_mode") == mode:
            return pooling
    is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    if stated or not is_classifier or config.get("classifier_pooling") == "mean":
        return "mean"
    # BERT's family classifies by its start marker, and a language model by its last token.
    return "first" if is_between_markers else "last"


def describe(name: str) -> Description:
    """Describe a sentence encoder. Only its small files are fetched."""
    _require_transformers(name)
    found = hub.snapshot(name, FILES, [POOLING, *STATED_LENGTHS])
    try:
        config = found.read_json("config.json")
        tokenizer = Tokenizer.from_str((found.folder / "tokenizer.json").read_text("utf-8"))
    except Exception as error:  # The tokenizers library raises the bare type.
        raise AcclimateError(
            f"{name} is not a sentence encoder, which needs a config.json, a tokenizer.json and a "
            f"model.safetensors ({error})."
        ) from error
    if config.get("is_encoder_decoder"):
        raise AcclimateError(f"{name} is an encoder-decoder model. Choose a sentence encoder.")
    tokenizer.no_padding()
    if found.read_optional_json("sentence_bert_config.json").get("do_lower_case"):
        steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
        tokenizer.normalizer = normalizers.Sequence(list(steps))
    probe = tokenizer.encode("a")
    inner = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    start = probe.ids[: min(inner, default=0)]
    opening = start + tokenizer.encode(_prompt(name, found), add_special_tokens=False).ids
    closing = probe.ids[max(inner, default=0) + 1 :]
    # RoBERTa's family spends two of its positions on padding.
    room = config.get("max_position_embeddings", 512) - 2 - len(opening) - len(closing)
    described = SentenceModel(
        config=config,
        opening=tuple(opening),
        closing=tuple(closing),
        pooling=_pooling(found, config, bool(start and closing)),
        max_tokens=min(room, ROW_TOKENS),
    )
    lengths = (found.read_optional_json(file).get(key) for file, key in STATED_LENGTHS.items())
    stated = next((length for length in lengths if isinstance(length, int)), None)
    trained = max(1, stated - len(opening) - len(closing)) if stated else room
    return Description(described, pack(tokenizer), min(trained, described.max_tokens))


# The encoder


class _HalfTable(nn.Module):
    """The token vectors, fixed and in 16 bits: they are most of a multilingual encoder's size."""

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach().half())

    def __deepcopy__(self, memo: dict[int, Any]) -> "_HalfTable":
        """Share the vectors. Every stage works on a copy of the model, and none changes them."""
        return _HalfTable(self.weight)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight).float()


class Markers(nn.Module):
    """Adds a network's start and end markers to (N, L) tokens. Returns token numbers and a mask."""

    opening: Tensor

    def __init__(self, described: SentenceModel, padding: int = 0) -> None:
        super().__init__()
        self.closing, self.padding = described.closing, padding
        opening = torch.tensor(described.opening, dtype=torch.int64)
        self.register_buffer("opening", opening + 1, persistent=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = torch.cat([self.opening.expand(tokens.shape[0], -1), tokens], 1)
        tokens = F.pad(tokens, (0, len(self.closing)))
        past_end = torch.arange(tokens.shape[1], device=tokens.device) - (tokens > 0).sum(1, True)
        for place, marker in enumerate(self.closing):
            tokens = tokens.masked_fill(past_end == place, marker + 1)
        return torch.where(tokens > 0, tokens - 1, self.padding), (tokens > 0).long()


class SentenceEncoder(SequenceEncoder):
    """From (N, L) tokens, at most `max_tokens` long, to (N, D) unit vectors."""

    def __init__(self, network: Any, described: SentenceModel) -> None:
        super().__init__()
        network.set_input_embeddings(_HalfTable(network.get_input_embeddings().weight))
        if hasattr(network, "pooler"):
            network.pooler = None
        self.network, self.described, self._marked = network, described, Markers(described)
        nn.Module.register_load_state_dict_pre_hook(self, hub.rename_stored_weights)

    def _pooled(self, mask: Tensor, **tokens: Tensor) -> Tensor:
        states = self.network(attention_mask=mask, **tokens).last_hidden_state
        pooling = self.described.pooling
        if pooling == "first":
            return F.normalize(states[:, 0])
        if pooling == "max":
            return F.normalize(states.masked_fill(mask[..., None] == 0, -1e4).amax(1))
        if pooling == "last":
            mask = mask - F.pad(mask[:, 1:], (0, 1))
        return F.normalize((states * mask[..., None]).sum(1))

    def to_tokens(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Look up the token vectors here, so that a conversion holds no second copy of them."""
        ids, mask = self._marked(inputs)
        return self.network.get_input_embeddings()(ids), mask

    def from_tokens(self, *tokens: Tensor) -> Tensor:
        vectors, mask = tokens
        return self._pooled(mask, inputs_embeds=vectors)

    def forward(self, tokens: Tensor) -> Tensor:
        ids, mask = self._marked(tokens)
        return self._pooled(mask, input_ids=ids)


def build(name: str, described: SentenceModel) -> SentenceEncoder:
    """Return an encoder to load saved weights into."""
    _require_transformers(name)
    architecture = Architecture(library="transformers", name=name, options=described.config)
    config = pretrained.transformers_config(architecture)
    # Random token vectors would take twice the memory of the saved ones that replace them.
    vocabulary, config.vocab_size = config.vocab_size, (config.pad_token_id or 0) + 1
    network = pretrained.random_network(config)
    table = network.get_input_embeddings()
    table.weight = nn.Parameter(torch.zeros(vocabulary, table.embedding_dim, dtype=torch.float16))
    network.config.vocab_size = vocabulary
    return SentenceEncoder(network, described)


def load_pretrained(name: str, described: SentenceModel) -> tuple[SentenceEncoder, str | None]:
    """Return the encoder with its published weights, and their revision on the hub."""
    found = hub.with_weights(name, FILES)
    with pretrained.loading(name):
        network = pretrained.load_network(name, found)
        table = network.get_input_embeddings()
        with torch.no_grad():  # Some tables, such as Gemma's, scale each vector as they give it.
            parts = torch.arange(table.num_embeddings).split(4096)
            table.weight = nn.Parameter(torch.cat([table(ids).half() for ids in parts]))
        # A copy, or the whole file stays mapped, with its float32 token vectors.
        return copy.deepcopy(SentenceEncoder(network, described)), found.revision
