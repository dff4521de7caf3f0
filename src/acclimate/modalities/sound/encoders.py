"""Clips as a model takes them, and their encoders: fixed features, a small network, and Whisper.

A row is int16 (1, samples), and inputs are floats padded with zeros. All the encoders start from
log-mel frames.
"""

import math
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from safetensors import safe_open
from torch import Tensor, nn

from acclimate.errors import AcclimateError
from acclimate.modalities import signals
from acclimate.modalities.base import FLOPS_PER_VALUE, Encoders, Export
from acclimate.modalities.pretrained import PROCESSOR, loading
from acclimate.modalities.signals import SMALL_CNN, Signals, average, last_step, spread, up_to
from acclimate.modalities.sound.reader import FULL_RATE, FULL_SCALE
from acclimate.models.formats import Architecture, View, Views
from acclimate.models.networks import hub
from acclimate.models.networks.hardware import ItemCost
from acclimate.models.networks.network import Backbone, Network, SequenceEncoder

LOWEST_RATE = 4000
SECONDS_IN_BATCH = 8
FAMILIES: signals.Families = {
    "gain": Signals.faded,
    **signals.FAMILIES,
    "masks": lambda clips: clips.blanked(0.2),
}


class SoundFormat(signals.SignalFormat):
    row_type: ClassVar[type[np.generic]] = np.int16
    padding: ClassVar[float] = 0
    scaling_shape: ClassVar[tuple[int, ...]] = (1,)
    view_families: ClassVar[tuple[str, ...]] = tuple(FAMILIES)

    kind: Literal["sound"] = "sound"
    rate: int = Field(ge=LOWEST_RATE, le=FULL_RATE, multiple_of=1000)

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, self.length)

    def present(self, inputs: Tensor) -> Tensor:
        return inputs != 0

    def to_inputs(self, rows: np.ndarray, device: torch.device) -> Tensor:
        return super().to_inputs(rows, device).float().div_(FULL_SCALE)

    def measure_scaling(self, inputs: Tensor) -> None:
        """Measure nothing, since each clip is scaled to its peak."""

    def normalise(
        self, inputs: Tensor, mean: Tensor, deviation: Tensor, architecture: Architecture
    ) -> Tensor:
        return self.trimmed(inputs)

    def make_view(self, inputs: Tensor, view: View, views: Views) -> Tensor:
        clips = Signals(inputs, last_step(self.present(inputs)))
        return clips.viewed(view, views, self.span).padded(self.padding)

    def vary(self, rows: np.ndarray, family: str) -> np.ndarray:
        clips = self.trimmed(self.to_inputs(rows, torch.device("cpu")))
        clips = FAMILIES[family](Signals(clips, last_step(self.present(clips)))).padded(0)
        peaks = clips.abs().amax(2, keepdim=True).clamp_min(1 / FULL_SCALE)
        return self.padded(list((clips / peaks * FULL_SCALE).round().numpy()))

    def batch_size(self, device: torch.device) -> int:
        seconds = SECONDS_IN_BATCH * (1 if device.type == "cpu" else 16)
        return max(1, min(2 * seconds, seconds * self.rate // self.span))


# Log-mel frames, on Whisper's scale, from waveforms at any rate up to 16 kHz.

FRAME_RATE = 100
BIN_HERTZ = 40
"""A window of 25 ms. At a lower sample rate the bins are the same, and the top ones are absent."""
PEAK = 0.5
"""Every clip is scaled so that its largest sample has this size."""
DECADES = 8
"""As in Whisper, power is clipped at this many powers of ten below the clip's highest."""
QUIET_DECIBELS, LOUD_DECIBELS = -40, -20
"""Relative to the loudest frame. A frame's weight in pooling rises from 0 to 1 between them."""


class Frames(NamedTuple):
    levels: Tensor
    """(N, bands, F), within about [-1, 1]. Padding reads as silence."""
    mask: Tensor
    """(N, 1, F)."""
    activity: Tensor
    """(N, 1, F), from 0 in the pauses to 1 near the clip's loudest, as weights for pooling."""


def mel_filters(bands: int, rate: int) -> Tensor:
    """Return Slaney's filters: even up to 1 kHz, logarithmic up to 8 kHz, and of equal area."""
    growth = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(8) / growth, bands + 2, dtype=torch.float64)
    corners = torch.where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) * growth).exp())
    filters = signals.triangles(corners, torch.arange(0, rate // 2 + 1, BIN_HERTZ))
    return filters * (2 / (corners[2:] - corners[:-2]))[:, None]


class LogMel(nn.Module):
    """Takes (N, 1, T) at any gain, padded with zeros. Adds `margin` frames of silence."""

    def __init__(self, rate: int, bands: int, margin: int = 0) -> None:
        super().__init__()
        filters = mel_filters(bands, rate) * (FULL_RATE / rate) ** 2  # Shorter windows sum less.
        self.heard = int((filters.sum(1) > 0).sum())
        """How many of the bands lie below half the rate."""
        self.hop, self.margin = rate // FRAME_RATE, margin
        self.power = signals.BandPower(2 * round(rate / BIN_HERTZ / 2), self.hop, filters)

    def forward(self, clips: Tensor) -> Frames:
        with torch.autocast(clips.device.type, enabled=False):
            lengths = last_step(clips != 0).clamp_min(1)
            present = up_to(lengths, clips.shape[2])
            clips = (clips - average(clips, present)) * present
            clips = clips * (PEAK / clips.abs().amax(2, keepdim=True).clamp_min(1e-9))
            # Every frame that overlaps the clip must exist, with or without padding after it.
            power = self.power(F.pad(clips, (0, self.hop * (2 + self.margin))))[:, 0]
            mask = up_to((lengths - 1) // self.hop + 1, power.shape[2])
            levels = power.clamp_min(1e-10).log10()
            levels = levels.maximum(levels.amax((1, 2), keepdim=True) - DECADES)
            loudness = 10 * (power.sum(1, keepdim=True) * mask).clamp_min(1e-10).log10()
            loudness = loudness - loudness.amax(2, keepdim=True)
            activity = (loudness - QUIET_DECIBELS) / (LOUD_DECIBELS - QUIET_DECIBELS)
            return Frames((levels + 4) / 4, mask, activity.clamp(0, 1) * mask)


# Encoders that need no download: fixed features of log-mel frames, and a small network on them.

LOG_MEL = "log-mel"
BANDS, NETWORK_BANDS = 80, 40
CEPSTRA, TRACKED = 20, 13
"""The first cepstra follow the spectrum's outline, and leave out a voice's pitch."""
RANGE = 1.5
"""60 dB on the scale of `Frames.levels`. What lies further below the peak is the room's noise."""
DILATIONS, KERNELS, PARTS = (1, 2, 4), 80, 8


def usual_frames(layout: SoundFormat) -> int:
    return math.ceil(layout.span * FRAME_RATE / layout.rate)


def _above_noise(levels: Tensor) -> Tensor:
    """Return the levels relative to the clip's highest, clipped where only noise remains."""
    return (levels - levels.amax((1, 2), keepdim=True)).clamp_min(-RANGE)


class MelFeatures(nn.Module):
    """(N, 1, T) -> (N, D).

    A microphone adds a constant to each band. Only the mean spectrum keeps it: every other feature
    is taken after that mean has been subtracted.
    """

    cosines: Tensor

    def __init__(self, layout: SoundFormat) -> None:
        super().__init__()
        self.mel = LogMel(layout.rate, BANDS)
        bands = self.mel.heard
        angles = torch.outer(torch.arange(CEPSTRA), torch.arange(bands) + 0.5) * math.pi / bands
        self.register_buffer("cosines", angles.cos() * 4 * (2 / bands) ** 0.5, persistent=False)
        self.kernels = nn.ModuleList(
            signals.RandomKernels(TRACKED, KERNELS, dilation, 1, mixed=None)
            for dilation in DILATIONS
        )

    def forward(self, clips: Tensor) -> Tensor:
        levels, _, activity = self.mel(clips)
        levels = _above_noise(levels[:, : self.mel.heard])
        spectrum = average(levels, activity)
        cepstra = self.cosines @ (levels - spectrum)
        changes = cepstra - torch.cat([cepstra[..., :1], cepstra], 2)[..., :-1]
        sizes = spread(cepstra, activity, 0.03)
        parts = [spectrum, sizes.log(), spread(changes, activity, 0.03).log()]
        parts.append(signals.outline(cepstra[:, :TRACKED], activity, PARTS))
        evened = (cepstra / sizes.sqrt() * activity)[:, :TRACKED]
        for kernels in self.kernels:
            response = kernels(evened).relu()
            parts.append((response * activity).amax(2, keepdim=True))
            parts.append(signals.outline(response, activity, 2))
        return torch.cat([part.flatten(1) for part in parts], 1)


class MelNetwork(nn.Module):
    """The small network on log-mel frames: (N, 1, T) -> (N, 8 * width)."""

    def __init__(self, layout: SoundFormat, width: int, depth: int) -> None:
        super().__init__()
        self.mel = LogMel(layout.rate, NETWORK_BANDS)
        self.network = signals.SmallNetwork(self.mel.heard, usual_frames(layout), width, depth)

    def forward(self, clips: Tensor) -> Tensor:
        levels, mask, _ = self.mel(clips)
        levels = _above_noise(levels[:, : self.mel.heard]) + RANGE / 2
        return self.network.forward(torch.cat([levels, mask], 1))


# Whisper's encoder (Radford et al. 2022), run on a clip's own length.
#
# It was trained on clips padded to 30 s, and its features are worse with no silence after them. So
# a few tokens of silence are spread over the rest of the 30 s, and attention counts each as often
# as the tokens that it stands for.

SILENT_TOKENS = 16
FRAMING = {"sampling_rate": 16000, "hop_length": 160, "n_fft": 400}
"""The spectrogram settings of every published Whisper model. `LogMel` supports no others."""


class Sizes(BaseModel):
    """The keys of config.json that shape the encoder."""

    d_model: int = Field(ge=1, le=4096)
    encoder_layers: int = Field(ge=1, le=64)
    encoder_attention_heads: int = Field(ge=1)
    encoder_ffn_dim: int = Field(ge=1, le=16384)
    num_mel_bins: int = Field(ge=1, le=256)
    max_source_positions: int = Field(ge=1, le=16384)


def describe_whisper(name: str) -> Architecture:
    """Describe a folder or a model on the hub, from its small files alone."""
    found = hub.snapshot(name, ["config.json"])
    config = found.read_json("config.json")
    if config.get("model_type") != "whisper":
        raise AcclimateError(
            f"The backbone {name!r} is not a Whisper model. For sound, set --backbone to a "
            "Whisper model such as openai/whisper-base, or to 'log-mel' or 'small-cnn'."
        )
    stated = found.read_optional_json(PROCESSOR)
    for key, usual in FRAMING.items():
        if stated.get(key, usual) != usual:
            raise AcclimateError(
                f"The {PROCESSOR} of {name} sets {key} to {stated[key]}. acclimate computes only "
                f"Whisper's usual spectrogram, with {usual}, so choose another backbone."
            )
    with loading(name):
        sizes = Sizes.model_validate(config)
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

    The features come from two layers. The last one represents words, and a middle one keeps more
    of how things sound.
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
        """Return each token's (N, T) place in the 30 s, and the (N, 1, T) log of its weight."""
        heard, window = mask.sum(2), self.embed_positions.num_embeddings
        index = torch.arange(mask.shape[2], device=mask.device)
        skipped = (window - heard - SILENT_TOKENS).clamp_min(0)
        # Close together at first, since silence just after a sound is unlike the rest.
        before, place = (
            at + skipped * ((at - heard) / (SILENT_TOKENS - 1)).clamp(0, 1) ** 4
            for at in (index - 1, index)
        )
        log_counts = (place - before).log().where(index < heard + SILENT_TOKENS, -1e4)
        # The 0.01 keeps another runtime from rounding a whole number down to the one before.
        return (place + 0.01).long().clamp_max(window - 1), log_counts[:, None]

    def to_tokens(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Compute the frames and their places, which need more precision than bfloat16 has."""
        levels, mask, activity = self.mel(inputs)
        mask, activity = (signals.pooled_mask(frames, 3, 2) for frames in (mask, activity))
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


def _flops(architecture: Architecture, layout: SoundFormat) -> float:
    """Estimate an encoder's operations for a clip of the usual length."""
    frames, mel = usual_frames(layout), 2 * (layout.rate / BIN_HERTZ) ** 2
    if architecture.name == LOG_MEL:
        return frames * (mel + 2 * len(DILATIONS) * KERNELS * TRACKED * signals.TAPS)
    if architecture.name == SMALL_CNN:
        return frames * mel + signals.network_flops(NETWORK_BANDS, frames, **architecture.options)
    sizes = Sizes(**architecture.options)
    tokens, width = layout.span / layout.rate * FRAME_RATE / 2 + SILENT_TOKENS, sizes.d_model
    layer = 4 * width * (2 * width + sizes.encoder_ffn_dim + tokens)
    stem = 6 * width * (width + 2 * sizes.num_mel_bins) + 2 * mel
    return tokens * (stem + sizes.encoder_layers * layer)


class SoundEncoders(Encoders[SoundFormat]):
    def build(self, architecture: Architecture, layout: SoundFormat) -> nn.Module:
        if architecture.name == LOG_MEL:
            return MelFeatures(layout)
        if architecture.name == SMALL_CNN:
            return MelNetwork(layout, **architecture.plain_options)
        return WhisperEncoder(Sizes(**architecture.options), layout.rate)

    def load(self, name: str, architecture: Architecture, layout: SoundFormat) -> Backbone:
        """Load Whisper's encoder. The weights of its decoder are never read."""
        found, encoder = hub.with_weights(name), self.build(architecture, layout)
        weights: dict[str, Tensor] = {}
        whole, shards = found.folder / hub.WEIGHTS, sorted(found.folder.glob("model-*.safetensors"))
        with loading(name):
            for path in shards if shards and not whole.exists() else [whole]:
                with safe_open(path, "pt") as file:
                    keys = [key for key in file.keys() if "encoder." in key]  # noqa: SIM118
                    weights |= {key.partition("encoder.")[2]: file.get_tensor(key) for key in keys}
            encoder.load_state_dict(weights)
        return Backbone(architecture, encoder, revision=found.revision)

    def cost(self, architecture: Architecture, layout: SoundFormat) -> ItemCost:
        """Estimate a clip's cost. For each value, its views cost half as much as a series' do."""
        return ItemCost(_flops(architecture, layout), FLOPS_PER_VALUE / 2 * layout.span)

    def export(self, model: Network, layout: SoundFormat, rows: np.ndarray) -> Export:
        waveforms = model.to_inputs(rows)[:, 0]
        return signals.export(model, rows, "waveforms", waveforms, sample_rate=str(layout.rate))
