"""A network in a folder gets its inputs as its config states, and so gives its own features."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from samples import shape_images
from signal_samples import write_clips, write_whisper
from test_backbones import BOTH, VISION, small_batches  # noqa: F401
from text_samples import TINY_BERT, reviews, write_encoder
from tokenizers import Tokenizer, processors

import acclimate
from acclimate.modalities.reading import read_dataset
from acclimate.pipeline.plan import make_plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_batches")]

SOURCE = shape_images(9, side=64)
HEAD_NOTE = "classification head in"
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}


def smooth_pictures(height, width, channels=3):
    """Resizing them there and back changes little."""
    coarse = np.random.default_rng(0).integers(0, 256, (3, 3, 3, 3), np.uint8)
    mode = "RGB" if channels == 3 else "L"
    return [Image.fromarray(one).resize((width, height)).convert(mode) for one in coarse]


def edit(file, **changes):
    content = json.loads(file.read_text()) if file.exists() else {}
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content | changes))


def write_timm(folder, shape=(3, 40, 40), name="test_resnet", **arguments):
    """As older releases of timm save it, with only `img_size` among the model's arguments."""
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=3, in_chans=shape[0], **arguments).eval()
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    stated = {"input_size": shape, "mean": [0.4] * shape[0], "std": [0.1] * shape[0]}
    kept = {key: value for key, value in arguments.items() if key == "img_size"}
    stated = json.loads((folder / "config.json").read_text())["pretrained_cfg"] | stated
    edit(folder / "config.json", pretrained_cfg=stated, model_args=kept)
    return network


def reopened(source, folder):
    run = acclimate.adapt(source, backbone=folder)
    return run, " ".join(json.loads((run.folder / "run.json").read_text())["plan"])


def assert_alike(found, expected, tolerance=0.02):
    """Relative to how much the items' features differ from each other."""
    expected = expected.flatten(1).numpy()
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected - expected[0])


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((3, 40, 40), {}),
        ((3, 96, 96), {"global_pool": "max"}),
        ((1, 40, 40), {}),
        ((3, 32, 64), {}),
        ((3, 64, 32), {"name": "test_vit", "img_size": (64, 32), "global_pool": "avg"}),
    ],
)
def test_a_timm_folder_gives_its_own_features(shape, arguments, tmp_path):
    network = write_timm(tmp_path, shape, **arguments)
    pictures = smooth_pictures(*shape[1:], shape[0])
    levels = torch.tensor(np.stack([np.atleast_3d(one) for one in pictures])).permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = network.forward_head(network.forward_features((levels / 255 - 0.4) / 0.1), True)
    run, plan = reopened(SOURCE, tmp_path)
    assert_alike(run.embed(pictures), expected)
    assert HEAD_NOTE in plan and f"{shape[2]} x {shape[1]} px" in plan


def square(side):
    return {"height": side, "width": side}


OBLONG = {"height": 32, "width": 48}
TRANSFORMERS = {
    "an edge": ("ResNet", RESNET, "ConvNext", {"size": {"shortest_edge": 40}, "crop_pct": 1.0}),
    "not normalised": ("ResNet", RESNET, "ViT", {"size": square(40), "do_normalize": False}),
    "not rescaled": ("ResNet", RESNET, "ViT", {"size": square(40), "do_rescale": False}),
    "scaled twice": (
        "ResNet",
        RESNET,
        "EfficientNet",
        {"size": square(40), "rescale_factor": 1 / 127.5, "rescale_offset": True},
    ),
    "grey": (
        "ResNet",
        RESNET | {"num_channels": 1},
        "ViT",
        {"size": square(40), "image_mean": 0.3, "image_std": 0.2},
    ),
    "oblong": ("ViT", VISION | {"image_size": (32, 48)}, "ViT", {"size": OBLONG}),
    "dinov2": ("Dinov2", VISION, "Bit", {"size": square(40), "crop_size": square(40)}),
    "clip": ("CLIP", BOTH, "CLIP", {"size": square(32), "crop_size": square(32)}),
    "siglip": ("Siglip", BOTH, "Siglip", {"size": square(32)}),
}


@pytest.mark.parametrize("case", TRANSFORMERS)
def test_a_transformers_folder_gives_what_its_head_was_trained_on(case, tmp_path):
    torch.manual_seed(0)
    family, settings, processing, options = TRANSFORMERS[case]
    kind = getattr(transformers, f"{family}ForImageClassification")
    network = kind(kind.config_class(**settings)).eval()
    processor = getattr(transformers, f"{processing}ImageProcessor")(**options)
    for part in (network, processor):
        part.save_pretrained(tmp_path)
    size = list(options["size"].values())
    pictures = smooth_pictures(size[0], size[-1], settings.get("num_channels", 3))
    network.classifier = torch.nn.Identity()
    with torch.no_grad():
        arrays = [np.atleast_3d(one) for one in pictures]  # Older processors need a channel axis.
        expected = network(**processor(arrays, return_tensors="pt")).logits
    run, plan = reopened(SOURCE, tmp_path)
    assert_alike(run.embed(pictures), expected)
    assert HEAD_NOTE in plan


def planned(backbone, name="auto", minutes=None, **keys):
    dataset = read_dataset(SOURCE, SOURCE[0])
    return make_plan(name, {"backbone": str(backbone)} | keys, dataset, minutes=minutes)


@pytest.mark.parametrize("recipe", ["auto", "fine-tuned"])
def test_only_the_user_changes_the_size_of_a_folder(recipe, tmp_path):
    write_timm(tmp_path, (3, 200, 200))
    hurried, told = planned(tmp_path, recipe, 1e-5), planned(tmp_path, recipe, image_size=24)
    assert (hurried.recipe.image_size, told.recipe.image_size) == (200, 24)
    assert all(HEAD_NOTE in " ".join(plan.reasons) for plan in (hurried, told))


@pytest.mark.parametrize(("classes", "size"), [(3, 200), (1000, 96)])
def test_on_the_hub_only_a_fine_tuned_network_keeps_its_size(classes, size, tmp_path, monkeypatch):
    write_timm(tmp_path / "saved", (3, 200, 200))
    edit(tmp_path / "saved/config.json", num_classes=classes)
    shutil.copytree(tmp_path / "saved", tmp_path / "models--owner--model/snapshots" / ("a" * 40))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert planned("owner/model@" + "a" * 40).recipe.image_size == size


def test_a_named_encoder_still_takes_its_size_from_the_pictures():
    plan = planned("resnet18.a1_in1k")
    assert plan.recipe.image_size == 128 and HEAD_NOTE not in " ".join(plan.reasons)


@pytest.mark.parametrize(
    ("shape", "message"),
    [([4, 32, 32], "4 channels"), ([3, "big", 32], "Cannot load"), ([3, 9, 9000], "9000")],
)
def test_an_input_that_cannot_be_given_is_refused(shape, message, tmp_path):
    write_timm(tmp_path)
    edit(tmp_path / "config.json", pretrained_cfg={"input_size": shape})
    with pytest.raises(acclimate.AcclimateError, match=message):
        planned(tmp_path)


TEXTS = ["a fine book", "the oven was awful and it is dull", "poor plot"]
POOLINGS = {
    "max": ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
    "last": ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    "mean": ({"pooling_mode_cls_token": False}, lambda states: states.mean(0)),
}


def embedded(folder, texts=TEXTS):
    run = acclimate.adapt(reviews(20), backbone=folder, overrides={"tfidf_width": 0})
    return run.embed(texts) / 4, (run.folder / "run.json").read_text()


@torch.no_grad()
def pooled(folder, pool, prompt=""):
    network = transformers.AutoModel.from_pretrained(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = [torch.tensor([tokenizer.encode(prompt + text).ids]) for text in TEXTS]
    vectors = torch.stack([pool(network(one).last_hidden_state[0]) for one in ids])
    return torch.nn.functional.normalize(vectors)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_sentence_encoder_gets_its_pooling_prompt_and_case(pooling, tmp_path):
    stated, pool = POOLINGS[pooling]
    edit(write_encoder(tmp_path, initializer_range=0.5) / "1_Pooling/config.json", **stated)
    edit(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    prompts = {"prompts": {"usual": "this is : "}, "default_prompt_name": "usual"}
    edit(tmp_path / "config_sentence_transformers.json", **prompts)
    found, plan = embedded(tmp_path, [text.upper() for text in TEXTS])
    assert_alike(found, pooled(tmp_path, pool, "this is : "))
    assert HEAD_NOTE not in plan


@pytest.mark.parametrize(("family", "place"), [("Bert", 0), ("Llama", -1)])
def test_a_text_classifier_is_pooled_where_its_head_reads(family, place, tmp_path):
    tokenizer = Tokenizer.from_file(file := str(write_encoder(tmp_path) / "tokenizer.json"))
    if family == "Llama":
        tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
        tokenizer.save(file)
    kind = getattr(transformers, f"{family}ForSequenceClassification")
    config = kind.config_class(vocab_size=60, initializer_range=0.5, **TINY_BERT)
    kind(config).save_pretrained(tmp_path)
    found, plan = embedded(tmp_path)
    assert_alike(found, pooled(tmp_path, lambda states: states[place]))
    assert HEAD_NOTE in plan


def test_a_whisper_folder_is_held_to_its_sample_rate_and_its_head_is_named(tmp_path):
    folder, clips = write_whisper(tmp_path / "whisper"), write_clips(tmp_path / "clips", 9)
    edit(folder / "config.json", architectures=["WhisperForAudioClassification"])
    plan = make_plan("auto", {"backbone": str(folder)}, read_dataset(clips, None))
    assert HEAD_NOTE in " ".join(plan.reasons)
    edit(folder / "preprocessor_config.json", sampling_rate=32000)
    with pytest.raises(acclimate.AcclimateError, match="sampling_rate to 32000"):
        acclimate.adapt(clips, backbone=folder)
