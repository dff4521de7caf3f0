import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from samples import shape_images

import acclimate
from acclimate.engine.inference import Embedder
from acclimate.modalities.images import backbones

STEPS = {"steps": 2, "batch_size": 4}


@pytest.fixture
def timm_folder(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3)})
    timm.models._hub.save_for_hf(model, tmp_path / "timm", safe_serialization=True)
    return tmp_path / "timm"


@pytest.fixture
def dinov2_folder(tmp_path):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56
    )
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dinov2")
    statistics = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    (tmp_path / "dinov2/preprocessor_config.json").write_text(json.dumps(statistics))
    return tmp_path / "dinov2"


@pytest.mark.parametrize("recipe", ["frozen", "fine-tuned"])
@pytest.mark.parametrize("folder", ["timm_folder", "dinov2_folder"])
def test_a_run_from_a_local_backbone_outlives_it(folder, recipe, folders, request, tmp_path):
    backbone, overrides = request.getfixturevalue(folder), {} if recipe == "frozen" else STEPS
    acclimate.adapt(
        *folders,
        tmp_path / "run",
        recipe=recipe,
        backbone=backbone,
        image_size=28,
        overrides=overrides,
    )
    shutil.rmtree(backbone)
    classifier = acclimate.load(tmp_path / "run")
    assert classifier.module.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
    labels = [
        line.split(",")[1]
        for line in (tmp_path / "run/predictions.csv").read_text().splitlines()[1:]
    ]
    assert classifier.predict(folders[1])["label"].tolist() == labels


def test_each_image_is_embedded_once(timm_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path / "cache"))
    batches, encode = [], Embedder.encode
    monkeypatch.setattr(
        Embedder, "encode", lambda self, rows: batches.append(1) or encode(self, rows)
    )
    source, (target, _) = shape_images(30), shape_images(20, seed=1)

    def embedded(images, size=32):
        batches.clear()
        run = acclimate.adapt(
            source, images, recipe="frozen", backbone=timm_folder, image_size=size
        )
        return run.predict_proba(target), len(batches)

    first, second = embedded(target), embedded(target[::-1])
    assert (first[1], second[1]) == (2, 0) and np.array_equal(first[0], second[0])
    (file,) = (tmp_path / "cache").rglob("*.sqlite")
    file.write_bytes(b"damaged" * 1000)
    assert np.array_equal(embedded(target)[0], first[0])
    assert "safe to delete" in capsys.readouterr().err
    assert embedded(target, size=48)[1] == 2


@pytest.mark.parametrize("backbone", ["facebook/not-cached", "resnet34.a3_in1k"])
def test_without_a_network_the_error_says_how_to_go_on(cli, folders, tmp_path, backbone):
    result = cli("adapt", *folders, "--out", tmp_path / "run", "--backbone", backbone)
    result.refused("Cannot download", "--from-scratch", "folder")


def test_the_anti_aliased_resnet_gets_a_small_stem(folders):
    run = acclimate.adapt(
        folders[0], recipe="erm", backbone="resnetblur18", from_scratch=True, overrides=STEPS
    )
    encoder = run.module.encoder
    assert encoder.conv1.stride == (1, 1) and isinstance(encoder.maxpool, torch.nn.Identity)
    assert any(isinstance(part, timm.layers.BlurPool2d) for part in encoder.modules())


def test_a_fixed_size_transformer_takes_multi_crop_views(folders):
    assert backbones.describe("test_vit").architecture.fixed_size
    run = acclimate.adapt(
        *folders,
        recipe="cl",
        backbone="test_vit",
        from_scratch=True,
        image_size=32,
        overrides=STEPS,
    )
    assert len(run.predict(folders[1])) == 45


def test_a_saved_architecture_cannot_make_a_library_load_other_files(tmp_path):
    def built(name, **options):
        architecture = backbones.Architecture(library="timm", name=name, options=options)
        return backbones.build(architecture, (32, 32, 3))

    assert built("test_resnet", checkpoint_path=str(tmp_path / "absent.pth")).num_classes == 0
    with pytest.raises(acclimate.AcclimateError, match="Unknown backbone"):
        built(f"local-dir:{tmp_path}")
