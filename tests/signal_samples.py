"""Tiny clips and series whose class is their frequency, and a tiny Whisper."""

import json

import numpy as np
import pandas as pd
import soundfile
import torch
from safetensors.torch import save_file

from acclimate.modalities.sound.encoders import Sizes, WhisperEncoder

HERTZ = {"low": 300, "middle": 800, "high": 1800}
TINY_WHISPER = {
    "d_model": 16,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "num_mel_bins": 80,
    "max_source_positions": 1500,
}


def tone(hertz, rate=8000, seconds=0.2, seed=0):
    rng, times = np.random.default_rng(seed), np.arange(int(rate * seconds)) / rate
    wave = np.sin(2 * np.pi * hertz * rng.uniform(0.95, 1.05) * times)
    return 0.4 * wave * np.hanning(len(times)) + rng.normal(0, 0.004, len(times))


def write_clips(root, count, rate=8000, gain=1.0):
    for number in range(count):
        name = list(HERTZ)[number % 3]
        (root / name).mkdir(parents=True, exist_ok=True)
        samples = tone(HERTZ[name], rate, 0.15 + number % 4 / 30, seed=rate + number)
        soundfile.write(root / name / f"{number:02}.wav", gain * samples, rate)
    return root


def write_whisper(folder, **sizes):
    sizes = TINY_WHISPER | sizes
    folder.mkdir()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        weights = WhisperEncoder(Sizes(**sizes), 16000).state_dict()
    weights["embed_positions.weight"] *= 0.01  # Or they would drown an untrained stem.
    named = {f"model.encoder.{name}": weight for name, weight in weights.items()}
    save_file(named, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(sizes | {"model_type": "whisper"}))
    return folder


def waves(count, seed=0, gain=1.0, offset=0.0, steps=48):
    """float32 (count, 3, steps) and labels."""
    rng, classes = np.random.default_rng(seed), np.arange(count) % 3
    phases = rng.uniform(0, 2 * np.pi, (count, 3, 1))
    series = np.sin(np.array([0.3, 0.8, 1.7])[classes, None, None] * np.arange(steps) + phases)
    series = gain * (series + rng.normal(0, 0.1, series.shape)) + offset
    return series.astype(np.float32), np.array(list(HERTZ))[classes]


def long_table(series, labels, interval=0.5):
    frames = [
        pd.DataFrame(one.T, columns=["x", "y", "z"]).assign(
            unit=f"u{number}", t=interval * np.arange(one.shape[1]), label=label
        )
        for number, (one, label) in enumerate(zip(series, labels, strict=True))
    ]
    return pd.concat(frames, ignore_index=True)
