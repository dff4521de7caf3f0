import shutil
import tomllib

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from samples import shape_images

import acclimate
from acclimate.modalities.images import backbones
from acclimate.modalities.images.formats import ImageFormat
from acclimate.models.networks.embedder import Embedder
from acclimate.training.loop import share_batch_norm

ENCODERS, LAYOUT = backbones.ImageEncoders(), ImageFormat(size=32, channels=3)

pytestmark = pytest.mark.slow

STEPS = {"steps": 2, "batch_size": 4}


@pytest.fixture
def small_batches(monkeypatch):
    """Each batch is padded to its full size, which would be hundreds of these tiny images."""
    monkeypatch.setattr(ImageFormat, "batch_size", lambda *_: 16)


@pytest.mark.parametrize("recipe", ["frozen", "fine-tuned"])
@pytest.mark.parametrize("folder", ["timm_folder", "dinov2_folder"])
@pytest.mark.usefixtures("small_batches")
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
    assert (first[1], second[1]) == (3, 0) and np.array_equal(first[0], second[0])
    (file,) = (tmp_path / "cache").rglob("*.sqlite")
    file.write_bytes(b"damaged" * 1000)
    assert np.array_equal(embedded(target)[0], first[0])
    assert "safe to delete" in capsys.readouterr().err
    assert embedded(target, size=48)[1] >= 3


@pytest.mark.parametrize("backbone", ["facebook/not-cached", "resnet34.a3_in1k"])
def test_without_a_network_the_error_says_how_to_go_on(cli, folders, tmp_path, backbone):
    result = cli("adapt", *folders, "--out", tmp_path / "run", "--backbone", backbone)
    result.refused("Cannot download", "--from-scratch", "folder")


def test_the_anti_aliased_resnet_gets_a_small_stem():
    run = acclimate.adapt(
        shape_images(9), recipe="erm", backbone="resnetblur18", from_scratch=True, overrides=STEPS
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
        return ENCODERS.build(architecture, LAYOUT)

    assert built("test_resnet", checkpoint_path=str(tmp_path / "absent.pth")).num_classes == 0
    with pytest.raises(acclimate.AcclimateError, match="Unknown backbone"):
        built(f"local-dir:{tmp_path}")


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = TOWER | {"image_size": 32, "patch_size": 8}
BOTH = {"vision_config": VISION, "text_config": TOWER | {"vocab_size": 8}}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
FAMILIES = {
    "ViTForImageClassification": (VISION, lambda m, x: m.vit(x).last_hidden_state[:, 0]),
    "CLIPModel": (BOTH, lambda m, x: m.vision_model(x).pooler_output),
    "SiglipModel": (BOTH, lambda m, x: m.vision_model(x).pooler_output),
    "SwinForImageClassification": (SWIN, lambda m, x: m.swin(x).pooler_output),
    "ConvNextForImageClassification": (
        {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1]},
        lambda m, x: m.convnext(x).pooler_output,
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_transformers_families_give_their_own_trained_features(family, tmp_path):
    torch.manual_seed(0)
    (settings, features), kind = FAMILIES[family], getattr(transformers, family)
    original = kind(kind.config_class(**settings)).eval()
    original.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    described = backbones.describe(str(tmp_path)).architecture
    loaded = ENCODERS.load(str(tmp_path), described, LAYOUT)
    saved = backbones.Architecture.model_validate_json(loaded.architecture.model_dump_json())
    rebuilt, images = ENCODERS.build(saved, LAYOUT).eval(), torch.rand(2, 3, 32, 32)
    rebuilt.load_state_dict(loaded.encoder.state_dict())
    torch.testing.assert_close(rebuilt(images), features(original, images))
    for side in (16, 48):
        assert rebuilt(torch.rand(2, 3, side, side)).shape == rebuilt(images).shape


def test_a_vit_saved_with_its_pooler_keeps_it():
    options = VISION | {"model_type": "vit"}
    saved = backbones.Architecture(library="transformers", name="vit", options=options)
    assert "network.pooler.dense.weight" in ENCODERS.build(saved, LAYOUT).state_dict()


def test_sharing_batch_norm_keeps_fused_activations():
    network, images = timm.create_model("test_efficientnet").eval(), torch.rand(2, 3, 32, 32)
    expected = network(images)
    share_batch_norm(network)
    assert isinstance(network.bn1, torch.nn.SyncBatchNorm)
    torch.testing.assert_close(network.eval()(images), expected)


@pytest.mark.parametrize("name", ["owner/model", "test_resnet.r160_in1k"])
@pytest.mark.usefixtures("small_batches")
def test_cached_weights_make_no_request_and_their_revision_is_kept(
    name, timm_folder, tmp_path, monkeypatch
):
    first, second = "a" * 40, "b" * 40
    repository = tmp_path / "hub" / "--".join(["models", *f"timm/{name}".split("/")[-2:]])
    shutil.copytree(timm_folder, repository / "snapshots" / first)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", pytest.fail)
    data = shape_images(9), shape_images(9, seed=1)[0]
    run = acclimate.adapt(*data, recipe="frozen", backbone=name, image_size=32)
    assert tomllib.loads((run.folder / "recipe.toml").read_text())["revision"] == first

    newer = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(newer, repository / "snapshots" / second, safe_serialization=True)
    (repository / "refs/main").write_text(second)
    again = acclimate.adapt(*data, recipe=run.folder / "recipe.toml")
    assert np.array_equal(again.embed(data[1]), run.embed(data[1]))
