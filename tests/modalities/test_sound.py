import io
import shutil
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import soundfile
import torch
from manual_pages import run_example
from signal_samples import HERTZ, TINY_WHISPER, tone, write_clips, write_whisper

import acclimate
from acclimate.modalities import files
from acclimate.modalities.reading import read
from acclimate.modalities.sound import encoders as whisper
from acclimate.modalities.sound.encoders import MelFeatures, MelNetwork, SoundFormat
from acclimate.modalities.sound.modality import Sound
from acclimate.modalities.sound.reader import decode

LAYOUT = SoundFormat(rate=8000, length=32000, span=1600)


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    root = tmp_path_factory.mktemp("sounds")
    return write_clips(root / "source", 30, 16000), write_clips(root / "target", 24, gain=0.1)


@pytest.fixture(scope="module")
def model(sounds, tmp_path_factory):
    # One layer is quicker to export. The tests of the encoder itself have two.
    backbone = write_whisper(tmp_path_factory.mktemp("backbone") / "whisper", encoder_layers=1)
    run = acclimate.adapt(*sounds, backbone=backbone, quiet=True)
    shutil.rmtree(backbone)  # A run holds all that it needs.
    return run


@pytest.mark.slow
def test_a_frozen_encoder_crosses_a_change_of_rate_and_gain(model, sounds):
    assert acclimate.load(model.folder).evaluate(sounds[1])["accuracy"] > 0.9
    assert model.module.layout.rate == 8000
    assert "<audio controls" in (model.folder / "report.html").read_text()


@pytest.mark.slow
def test_offline_it_says_so_and_uses_log_mel_features(sounds, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    run = acclimate.adapt(*sounds)
    assert "Using log-mel features" in capsys.readouterr().err
    assert run.evaluate(sounds[1])["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"),
    [("wav", 44100, 2), ("flac", 96000, 6), ("ogg", 22050, 1), ("mp3", 48000, 2)],
)
def test_any_format_rate_and_channel_count_reads_alike_unless_truncated(
    tmp_path, suffix, rate, channels
):
    path = tmp_path / f"clip.{suffix}"
    soundfile.write(path, np.tile(tone(800, rate, 2)[:, None], channels), rate)
    samples = decode(path, 8000, 32000).samples
    assert len(samples) == pytest.approx(16000, abs=500)
    assert np.corrcoef(samples[:15000], tone(800, 8000, 2)[:15000])[0, 1] > 0.98
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(files.Unreadable, match="truncated"):
        decode(path, 8000, 32000)


def test_channels_in_opposite_phase_and_a_piped_header_are_read(tmp_path):
    path = tmp_path / "clip.wav"
    soundfile.write(path, np.stack([tone(800), -tone(800)], 1), 8000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert np.corrcoef(decode(path, 8000, 32000).samples, tone(800))[0, 1] ** 2 > 0.99


def encoded(form, seconds=2, **options):
    """Noise and then a tone, so that a variable bit rate falls."""
    samples = 0.3 * np.sin(np.arange(8000 * seconds) * 0.05)
    samples[: len(samples) // 10] = np.random.default_rng(0).uniform(-0.5, 0.5, len(samples) // 10)
    soundfile.write(buffer := io.BytesIO(), samples, 8000, format=form, **options)
    return buffer.getvalue()


def without_length(mp3):
    """The first frame states the length."""
    return mp3[mp3.index(mp3[:2], 4) :]


@pytest.fixture(scope="module")
def streams():
    wav, flac, ogg, longer = encoded("WAV"), encoded("FLAC"), encoded("OGG"), encoded("OGG", 20)
    mp3 = encoded("MP3", bitrate_mode="VARIABLE", compression_level=0.3)
    constant = encoded("MP3", bitrate_mode="CONSTANT", compression_level=0.3)
    bare, tag = without_length(mp3), b"ID3\3\0\0\0\0\0\x20" + b"\xff\xfb\x90\0" * 8
    return {
        "unsized.flac": flac[:22] + bytes(20) + flac[42:],
        "tagged.ogg": ogg + b"TAG" + bytes(125),
        "unflagged.ogg": longer[: longer.rindex(b"OggS")],
        "tagged.mp3": tag + mp3 + b"TAG" + bytes(125),
        "constant.mp3": without_length(constant),
        "misnamed.mp3": wav,
        "unsized.wav": wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:],
        "bare.mp3": bare,
        "tagged-bare.mp3": tag + bare + b"TAG" + bytes(125),
        "stopped.mp3": bare[:-30],
        "joined-late.mp3": b"\x11" * 200 + bare,
        "padded.mp3": bytes(300) + mp3,
        "pictured.mp3": b"ID3\3\0\0\0\2\0\0" + bytes(1 << 15) + without_length(constant),
        "annotated.wav": wav + b"LIST\0\x10\0\0" + b"note" * 1024,
        "padded.wav": wav + bytes(5000),
        "outgrown.wav": wav[:40] + (8000).to_bytes(4, "little") + wav[44:],
        "joined.mp3": tag + mp3 + tag + mp3,
        "holed.mp3": bare[:1000] + bytes(3000) + bare[1000:],
        "joined.ogg": ogg + encoded("OGG"),
        "cut.ogg": longer[: len(longer) * 2 // 3],
        "cut.flac": flac[:22] + bytes(20) + flac[42:-999],
        "noise.mp3": np.random.default_rng(0).bytes(100_000),
    }


@pytest.mark.parametrize(
    "name",
    [
        *("unsized.flac", "tagged.ogg", "unflagged.ogg"),
        *("unsized.wav", "annotated.wav", "padded.wav"),
        *("tagged.mp3", "constant.mp3", "misnamed.mp3", "bare.mp3", "tagged-bare.mp3"),
        *("stopped.mp3", "joined-late.mp3", "padded.mp3", "pictured.mp3"),
    ],
)
def test_streamed_and_tagged_clips_are_read_whole(streams, name, tmp_path):
    (path := tmp_path / name).write_bytes(streams[name])
    clip = decode(path, 8000, 16000)
    assert len(clip.samples) == 16000
    assert clip.seconds == pytest.approx(2, abs=0.2) or name == "unflagged.ogg"
    start = decode(path, 8000, 800)
    assert (len(start.samples), start.seconds) == (800, clip.seconds)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("outgrown.wav", "longer than its header says"),
        ("joined.mp3", "longer than its header says"),
        ("joined.ogg", "longer than its header says"),
        ("holed.mp3", "damaged"),
        ("cut.ogg", "truncated"),
        ("cut.flac", "truncated"),
        ("noise.mp3", "not sound"),
    ],
)
def test_a_clip_that_would_be_read_only_in_part_is_refused(streams, name, reason, tmp_path):
    (path := tmp_path / name).write_bytes(streams[name])
    with pytest.raises(files.Unreadable, match=reason):
        decode(path, 8000, 32000)


def test_each_odd_clip_is_named(model, tmp_path, capsys):
    soundfile.write(tmp_path / "fine.wav", tone(300), 8000)
    soundfile.write(tmp_path / "click.wav", [0.5, -0.5], 8000)
    soundfile.write(tmp_path / "silent.wav", np.zeros(4000), 8000)
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "long.wav", np.resize(tone(300), 3600 * 100), 100)
    (tmp_path / "cut.wav").write_bytes((tmp_path / "fine.wav").read_bytes()[:2000])
    (tmp_path / "phone.m4a").write_bytes(b"\0\0\0\x20ftypM4A " * 9)
    assert model.predict(tmp_path)["id"].tolist() == ["click.wav", "fine.wav", "long.wav"]
    said = capsys.readouterr().err
    for message in (
        "silent.wav (it is silent)",
        "empty.wav (it is empty)",
        "cut.wav (it is truncated)",
        "phone.m4a (convert it to WAV",
        "long.wav (60.0 min). Using the first 4 s",
        "long.wav (100 Hz)",
    ):
        assert message in said


@pytest.mark.slow
def test_manifests_lists_and_the_estimator_take_clips(model, sounds):
    source, target = (sorted(folder.glob("*/*.wav")) for folder in sounds)
    expected = model.predict_proba(sounds[1])
    for given in (target, pd.DataFrame({"path": target}), pd.DataFrame({"audio": target})):
        np.testing.assert_allclose(model.predict_proba(given), expected, atol=1e-4)
    labels = [path.parent.name for path in source] + [None] * len(target)
    estimator = acclimate.AdaptiveClassifier(overrides={"backbone": "log-mel"})
    estimator.fit(source + target, labels)
    assert estimator.score(target, [path.parent.name for path in target]) > 0.9


@pytest.mark.parametrize(
    "build",
    [
        lambda: MelFeatures(LAYOUT),
        lambda: MelNetwork(LAYOUT, 4, 2),
        lambda: whisper.WhisperEncoder(whisper.Sizes(**TINY_WHISPER), 8000),
    ],
)
@torch.no_grad()
def test_features_depend_on_neither_padding_nor_gain(build):
    torch.manual_seed(0)
    encoder, clip = build().eval(), torch.tensor(tone(800, seconds=0.213)).float().view(1, 1, -1)
    padded = torch.nn.functional.pad(clip / 20, (0, 3001))
    torch.testing.assert_close(encoder(padded), encoder(clip), atol=1e-3, rtol=0)


@torch.no_grad()
def test_the_encoder_is_whispers_own(tmp_path):
    """With a window that the silent tokens just fill, nothing is approximated."""
    from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperModel

    samples = tone(800, 16000, 0.5).astype(np.float32)
    samples[:400] = 0  # The original mirrors the start, where this pads it with zeros.
    samples *= 0.5 / np.abs(samples - samples.mean()).max()
    sizes, window = TINY_WHISPER | {"max_source_positions": 42}, 2 * 42 * 160
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    torch.manual_seed(0)
    original = WhisperModel(WhisperConfig(**sizes, **tokens, **decoder, vocab_size=4, init_std=0.2))
    original.eval().save_pretrained(tmp_path)
    architecture, layout = (
        whisper.describe_whisper(str(tmp_path)),
        LAYOUT.model_copy(update={"rate": 16000}),
    )
    encoder = Sound.encoders.load(str(tmp_path), architecture, layout).encoder

    clip, encoder.mel.margin = torch.from_numpy(samples).view(1, 1, -1), 31  # 84 frames in all
    frames = encoder.mel(clip)
    extracted = WhisperFeatureExtractor()(samples, sampling_rate=16000, max_length=window)
    levels = torch.tensor(np.array(extracted.input_features))
    torch.testing.assert_close(frames.levels[:, 3:, 3:], levels[:, 3:, 3:], atol=0.02, rtol=0)
    weights = torch.nn.functional.max_pool1d(frames.activity, 3, 2, 1)
    expected = weights @ original.encoder(frames.levels).last_hidden_state / weights.sum()
    torch.testing.assert_close(encoder(clip)[:, 16:], expected[0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_exported_file_takes_waveforms_of_any_length(model, tmp_path):
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_modelmeta().custom_metadata_map["sample_rate"] == "8000"
    for seconds in (0.01, 0.77, 5):
        path = tmp_path / f"{seconds}.wav"
        soundfile.write(path, tone(HERTZ["high"], seconds=seconds), 8000)
        samples, _ = soundfile.read(path, dtype="float32")
        (probabilities,) = session.run(None, {"waveforms": samples[None]})
        np.testing.assert_allclose(probabilities, model.predict_proba(path), atol=5e-3)
    soundfile.write(path := tmp_path / "clip.wav", tone(HERTZ["high"]), 8000)
    example = run_example("guides/sound.md", tmp_path, "InferenceSession")
    assert [example["label"]] == model.predict(path)["label"].tolist()


def test_clips_beyond_memory_go_to_disk_and_long_ones_are_played_in_part(
    sounds, monkeypatch, tmp_path
):
    items = read(sounds[1], labelled=False)
    expected = Sound().load(items, LAYOUT)[0].take(slice(None))
    monkeypatch.setattr(files, "IN_MEMORY_BYTES", 5000)
    np.testing.assert_array_equal(Sound().load(items, LAYOUT)[0].take(slice(None)), expected)
    soundfile.write(tmp_path / "long.wav", tone(300, seconds=32), 8000)
    shown = Sound().reader.show(read(tmp_path, labelled=False), 0)
    assert soundfile.info(io.BytesIO(shown.audio)).duration == 30
    assert shown.text == "This is the first 30 s of 32 s. No model uses more."


def test_mistakes_are_explained(sounds, cli, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    arguments = "adapt", *sounds, "--out", tmp_path / "run"
    cli(*arguments, "--backbone", tmp_path).refused("not a Whisper model")
    backbone = write_whisper(tmp_path / "whisper")
    (backbone / "model.safetensors").write_bytes(b"damaged")
    cli(*arguments, "--backbone", backbone).refused("Cannot load a backbone")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    cli("check", *sounds).refused('pip install "acclimate[sound]"')
