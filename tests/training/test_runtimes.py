"""Frozen encoders outside eager float32: the same features, kept apart, and no telemetry."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from samples import shape_images
from signal_samples import write_clips, write_whisper
from text_samples import reviews, write_encoder

import acclimate
from acclimate.errors import AcclimateError
from acclimate.models.networks import hardware
from acclimate.models.networks import openvino as conversion

pytestmark = pytest.mark.skipif(
    not hardware.conversions(torch.device("cpu")), reason="OpenVINO is not installed"
)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ACCLIMATE_RUNTIME", "openvino")
    monkeypatch.setenv("ACCLIMATE_PRECISION", "float32")
    conversion.Conversion._loaded.clear()
    return tmp_path / "cache"


def runtime_of(run):
    saved = json.loads((run.folder / "models/baseline/model.json").read_text())["runtime"]
    return saved["library"], saved["precision"]


def on_images(backbone, **options):
    return acclimate.adapt(
        shape_images(30), recipe="reference", backbone=backbone, image_size=28, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["timm_folder", "dinov2_folder", "text", "sound"])
def test_a_conversion_gives_the_features_of_torch(kind, request, tmp_path, monkeypatch):
    if kind == "text":
        source, backbone = reviews(30), write_encoder(tmp_path / "encoder")
        new = [" ".join(source["text"][:n]) for n in range(1, 12)]
    elif kind == "sound":
        source = new = write_clips(tmp_path / "clips", 12)
        backbone = write_whisper(tmp_path / "encoder")
    else:
        source, backbone = shape_images(30), request.getfixturevalue(kind)
        new = shape_images(7, seed=1)[0]
    size = None if kind in ("text", "sound") else 28
    run = acclimate.adapt(source, recipe="reference", backbone=backbone, image_size=size)
    assert runtime_of(run) == ("openvino", "float32")
    converted = run.embed(new)
    monkeypatch.setenv("ACCLIMATE_RUNTIME", "torch")
    np.testing.assert_allclose(converted, run.embed(new), atol=2e-4)
    assert len(list((tmp_path / "cache").rglob("*.sqlite"))) == 2


@pytest.mark.slow
def test_a_conversion_is_kept_and_a_damaged_one_is_made_again(timm_folder, cache, capsys):
    run = on_images(timm_folder)
    for seed, conversions in enumerate([1, 0, 1], 1):
        if seed == 3:
            next(cache.rglob("*.zip")).write_bytes(b"damaged")
        conversion.Conversion._loaded.clear()
        run.predict(shape_images(5, seed)[0])
        assert capsys.readouterr().err.count("Converting") == conversions


@pytest.mark.slow
def test_a_conversion_that_changes_the_features_is_not_used(timm_folder, monkeypatch, capsys):
    real = conversion.Conversion.run
    monkeypatch.setattr(conversion.Conversion, "run", lambda *given: 1.1 * real(*given))
    assert runtime_of(on_images(timm_folder)) == ("torch", "float32")
    assert "features differ" in capsys.readouterr().err


@pytest.mark.slow
def test_a_short_job_is_not_converted(timm_folder, monkeypatch, cache):
    monkeypatch.delenv("ACCLIMATE_RUNTIME")
    assert runtime_of(on_images(timm_folder)) == ("torch", "float32")
    assert not list(cache.rglob("*.zip"))


@pytest.mark.slow
def test_a_run_keeps_its_precision(dinov2_folder, monkeypatch, cache):
    monkeypatch.setenv("ACCLIMATE_RUNTIME", "torch")
    new = shape_images(5, seed=1)[0]
    exact = on_images(dinov2_folder).embed(new)
    monkeypatch.setenv("ACCLIMATE_PRECISION", "bfloat16")
    run = on_images(dinov2_folder)
    halved = run.embed(new)
    assert 0 < np.abs(halved - exact).max() < 0.1
    monkeypatch.delenv("ACCLIMATE_PRECISION")
    for file in cache.rglob("*bfloat16.sqlite"):
        file.unlink()
    assert np.array_equal(acclimate.load(run.folder).embed(new), halved)


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_is_chosen_only_where_the_cpu_has_it(native, monkeypatch):
    monkeypatch.delenv("ACCLIMATE_PRECISION")
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: native)
    speed = hardware.Speed.of(torch.device("cpu"))
    assert (hardware.conversions(speed.device)[0].precision == "bfloat16") == native
    assert speed.embedding_seconds(1e10, speed.embeddable(1e10, 100)) == pytest.approx(100, 0.01)


def test_a_misspelt_setting_is_named(timm_folder, monkeypatch):
    monkeypatch.setenv("ACCLIMATE_RUNTIME", "onnx")
    with pytest.raises(AcclimateError, match="ACCLIMATE_RUNTIME is 'onnx'"):
        on_images(timm_folder)


@pytest.mark.slow
def test_openvino_is_loaded_without_its_telemetry(timm_folder, tmp_path):
    on_images(timm_folder)
    assert not [name for name in sys.modules if name.startswith("openvino_telemetry")]
    program = "from acclimate.extras import *; silent_openvino().Core()"
    (home := tmp_path / "home").mkdir()
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"HOME": str(home)}, check=True
    )
    assert not list(home.iterdir())
