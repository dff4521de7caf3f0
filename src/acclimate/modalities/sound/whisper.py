"""Whisper's encoder (Radford et al. 2022), run on a clip's own length.

It was trained on clips padded to 30 s, and its features are worse with no silence after them. So
a few tokens of silence are spread over the rest of the 30 s, and attention counts each as often
as the tokens that it stands for.
"""

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from acclimate.deep import hub
from acclimate.deep.frozen import SequenceEncoder
from acclimate.errors import AcclimateError
from acclimate.modalities.signals.pooling import average
from acclimate.modalities.sound.formats import SoundFormat
from acclimate.modalities.sound.mel import FRAME_RATE, LogMel, mel_flops
from acclimate.models.architecture import Architecture

SILENT_TOKENS = 16
TOKEN_RATE = FRAME_RATE // 2
PROCESSOR = "preprocessor_config.json"
FRAMING = {"sampling_rate": 16000, "hop_length": 160, "n_fft": 400}
"""That of every published Whisper model, and the only one that `LogMel` computes."""


class Sizes(BaseModel):
    """The keys of config.json that shape the encoder."""

    d_model: int = Field(ge=1, le=4096)
    encoder_layers: int = Field(ge=1, le=64)
    encoder_attention_heads: int = Field(ge=1)
    encoder_ffn_dim: int = Field(ge=1, le=16384)
    num_mel_bins: int = Field(ge=1, le=256)
    max_source_positions: int = Field(ge=1, le=16384)

    def flops(self, layout: SoundFormat) -> float:
        tokens, width = layout.span / layout.rate * TOKEN_RATE + SILENT_TOKENS, self.d_model
        layer = 4 * width * (2 * width + self.encoder_ffn_dim + tokens)
        stem = 6 * width * (width + 2 * self.num_mel_bins) + 2 * mel_flops(layout.rate)
        return tokens * (stem + self.encoder_layers * layer)


def describe(name: str) -> Architecture:
    found = hub.snapshot(name, ["config.json"])
    config = found.read_json("config.json")
    if config.get("model_type") != "whisper":
        raise AcclimateError(
            f"The backbone {name!r} is not a Whisper model. Sound uses one of those, such as "
            "openai/whisper-base, or 'log-mel' or 'small-cnn'."
        )
    stated = found.read_optional_json(PROCESSOR)
    for key, usual in FRAMING.items():
        if stated.get(key, usual) != usual:
            raise AcclimateError(
                f"The {PROCESSOR} of {name} sets {key} to {stated[key]}. acclimate computes only "
                f"Whisper's usual spectrogram, with {usual}, so choose another backbone."
            )
    try:
        sizes = Sizes.model_validate(config)
    except ValidationError as error:
        raise hub.unloadable(name, error) from error
    return Architecture(library="acclimate", name=name, options=sizes.model_dump())


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.v_proj, self.out_proj = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, tokens: Tensor, log_counts: Tensor) -> Tensor:
        queries, keys, values = (
            projection(tokens).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        bias = log_counts[:, None].expand(-1, -1, tokens.shape[1], -1)
        mixed = F.scaled_dot_product_attention(queries, keys, values, bias)
        return self.out_proj.forward(mixed.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, hidden = sizes.d_model, sizes.encoder_ffn_dim
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.self_attn = _Attention(width, sizes.encoder_attention_heads)
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, tokens: Tensor, log_counts: Tensor) -> Tensor:
        tokens = tokens + self.self_attn(self.self_attn_layer_norm(tokens), log_counts)
        return tokens + self.fc2.forward(F.gelu(self.fc1(self.final_layer_norm(tokens))))


class WhisperEncoder(SequenceEncoder):
    """(N, 1, T) -> (N, 2 * d_model). Its parts have the names that the published weights use.

    The features are the last layer's, which knows words, and a middle one's, which keeps more of
    how things sound.
    """

    def __init__(self, sizes: Sizes, rate: int) -> None:
        super().__init__()
        width = sizes.d_model
        self.mel = LogMel(rate, sizes.num_mel_bins, margin=2 * SILENT_TOKENS + 2)
        self.conv1 = nn.Conv1d(sizes.num_mel_bins, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(sizes.max_source_positions, width)
        self.layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.encoder_layers))
        self.layer_norm = nn.LayerNorm(width)

    def _positions(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's (N, T) place in the 30 s, and the (N, 1, T) log of how many it is worth."""
        own, window = mask.sum(2), self.embed_positions.num_embeddings
        index = torch.arange(mask.shape[2], device=mask.device)
        skipped = (window - own - SILENT_TOKENS).clamp_min(0)
        # Close together at first, since silence just after a sound is unlike the rest.
        before, place = (
            at + skipped * ((at - own) / (SILENT_TOKENS - 1)).clamp(0, 1) ** 4
            for at in (index - 1, index)
        )
        log_counts = (place - before).log().where(index < own + SILENT_TOKENS, -1e4)
        # The nudge keeps a whole number from being rounded differently by another runtime.
        return (place + 0.01).long().clamp_max(window - 1), log_counts[:, None]

    def to_tokens(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Powers span many decades, and places count to 1,500: bfloat16 can hold neither."""
        levels, mask, activity = self.mel(inputs)
        mask, activity = (F.max_pool1d(frames, 3, 2, 1) for frames in (mask, activity))
        places, log_counts = self._positions(mask)
        return levels.mT, places, log_counts[:, 0], activity[:, 0]

    def from_tokens(self, *parts: Tensor) -> Tensor:
        frames, places, log_counts, activity = parts
        log_counts, activity = log_counts[:, None], activity[:, None]
        # OpenVINO cannot convert `mT`.
        tokens = F.gelu(self.conv2(F.gelu(self.conv1(frames.transpose(1, 2))))).transpose(1, 2)
        tokens = tokens + self.embed_positions(places)
        for depth, layer in enumerate(self.layers):
            tokens = layer(tokens, log_counts)
            if depth == len(self.layers) // 2:
                middle = F.layer_norm(tokens, self.layer_norm.normalized_shape)
        both = torch.cat([middle, self.layer_norm(tokens)], 2)
        return average(both.transpose(1, 2), activity)[..., 0]

    def forward(self, clips: Tensor) -> Tensor:
        return self.from_tokens(*self.to_tokens(clips))


def load(name: str, sizes: Sizes, rate: int) -> tuple[WhisperEncoder, str | None]:
    """The encoder with its weights, and their revision. The decoder's are never read."""
    found, encoder = hub.with_weights(name), WhisperEncoder(sizes, rate)
    weights: dict[str, Tensor] = {}
    whole = found.folder / hub.WEIGHTS
    files = [whole] if whole.exists() else sorted(found.folder.glob("model-*.safetensors"))
    try:
        for path in files or [whole]:
            with safe_open(path, "pt") as file:
                keys = [key for key in file.keys() if "encoder." in key]  # noqa: SIM118
                weights |= {key.partition("encoder.")[2]: file.get_tensor(key) for key in keys}
        encoder.load_state_dict(weights)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise hub.unloadable(name, error) from error
    return encoder, found.revision
