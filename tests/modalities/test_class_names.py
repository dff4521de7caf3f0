"""Class names and descriptions as knowledge, and the choice among encoders."""

import json
import shutil
import tomllib
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from samples import blob_tables, shape_images, write_folder
from test_backbones import small_batches  # noqa: F401
from text_samples import OPINIONS, reviews, write_encoder
from tokenizers import Tokenizer

import acclimate
from acclimate.data.labels import class_texts, read_descriptions
from acclimate.data.options import DEFAULT_READING
from acclimate.errors import AcclimateError
from acclimate.modalities.images import backbones
from acclimate.modalities.images import modality as defaults
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.reading import read_dataset
from acclimate.models.learners.linear import labelled_features
from acclimate.models.learners.source_only import fit_source_only
from acclimate.models.networks.hardware import ItemCost
from acclimate.pipeline.plan import make_plan
from acclimate.selection.encoders import best_encoder

ENCODERS, LAYOUT = backbones.ImageEncoders(), ImageFormat(size=32, channels=3)

CLASSES, WIDTH = 4, 24
MEANINGS = np.eye(CLASSES, WIDTH)


def with_a_shortcut(count, seed, shortcut):
    """The first features are the class's meaning. The next give it away, but only in the source."""
    generator, labels = np.random.default_rng(seed), np.arange(count) % CLASSES
    rows = 4.5 * MEANINGS[labels] + generator.normal(size=(count, WIDTH))
    cues = labels if shortcut else generator.permutation(labels)
    rows[np.arange(count), CLASSES + cues] += 8
    return rows.astype(np.float32), labels


def accuracy_with(class_vectors):
    target, truth = with_a_shortcut(400, 1, shortcut=False)
    target[:, -4:] += 3
    data = labelled_features(*with_a_shortcut(200, 0, shortcut=True), CLASSES)
    fit = fit_source_only(replace(data, target=target, class_vectors=class_vectors))
    return np.mean(fit.head.probabilities(target).argmax(1) == truth), fit.note


def test_names_that_mean_the_classes_outlast_a_shortcut_in_the_source():
    (named, note), (plain, _) = accuracy_with(MEANINGS), accuracy_with(None)
    assert named > plain + 0.15 and "joined" in note


@pytest.mark.slow
@pytest.mark.parametrize(
    "vectors",
    [MEANINGS[[1, 2, 3, 0]], MEANINGS[[1, 0, 2, 3]], np.ones_like(MEANINGS), MEANINGS[:, ::-1]],
    ids=["all wrong", "two swapped", "all alike", "beside the point"],
)
def test_useless_names_change_nothing(vectors):
    accuracy, note = accuracy_with(vectors)
    assert accuracy == accuracy_with(None)[0] and "left out" in note


@pytest.mark.slow
def test_names_must_beat_guessing_where_the_labels_cannot():
    rows = np.random.default_rng(0).normal(size=(40, WIDTH)).astype(np.float32)
    data = labelled_features(rows, np.arange(40) % CLASSES, CLASSES)
    for start in range(0, WIDTH, CLASSES):
        vectors = np.roll(MEANINGS, start, 1)
        assert "left out" in fit_source_only(replace(data, class_vectors=vectors)).note


@pytest.mark.parametrize(
    ("classes", "described", "texts"),
    [
        (["PlayMusic", "give_way"], {}, ["play music", "give way"]),
        (["犬", "猫"], {}, ["犬", "猫"]),
        (["limit 30", "limit 50", "stop"], {}, ["limit 30", "limit 50", "stop"]),
        (["0", "dog"], {"0": "A cat."}, ["A cat.", "dog"]),
        (["0", "1"], {"0": "A cat."}, None),
        (["A", "B"], {}, None),
        (["class_1", "class_2"], {}, None),
    ],
)
def test_names_become_words_and_codes_do_not(classes, described, texts):
    assert class_texts(classes, described) == texts


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ('Label;Description\n1;"a cat; small"\n2;\n07;a dog\n', None),
        ("class,text\n1,a cat\n", "needs the columns label and description"),
        ("label,description\n1,a cat\n1,a dog\n", "describes '1' twice"),
        ("label,description\n1,\n", "describes no class"),
    ],
)
def test_a_file_of_descriptions_is_read_or_its_fault_named(content, complaint, tmp_path):
    (file := tmp_path / "classes.csv").write_text(content, "utf-8-sig")
    if complaint:
        with pytest.raises(AcclimateError, match=complaint):
            read_descriptions(file, DEFAULT_READING)
    else:
        assert read_descriptions(file, DEFAULT_READING) == {"1": "a cat; small", "07": "a dog"}


def write_image_text(folder, family="Siglip"):
    write_encoder(folder)  # For its tokenizer.
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2}
    text = {"vocab_size": 60, "max_position_embeddings": 12, "eos_token_id": 3}
    config = getattr(transformers, f"{family}Config")(
        vision_config=tower | {"image_size": 32, "patch_size": 8}, text_config=tower | text
    )
    torch.manual_seed(0)
    network = getattr(transformers, f"{family}Model")(config).eval()
    network.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]"}))
    return network


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
@torch.no_grad()
def test_texts_are_ranked_for_an_image_as_by_the_library(family, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "PROMPTS", ("{}",))
    network, texts = write_image_text(tmp_path, family), ["a book", "the dull knife", "oven"]
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.enable_padding(length=12)
    ids = torch.tensor([text.ids for text in tokenizer.encode_batch(texts)])
    image = torch.randn(1, 3, 32, 32)
    (expected,) = network(input_ids=ids, pixel_values=image).logits_per_image
    described = backbones.describe(str(tmp_path)).architecture
    (features,) = ENCODERS.load(str(tmp_path), described, LAYOUT).encoder(image)
    scores = backbones.embed_prompts(described, texts) @ features.numpy()
    assert np.corrcoef(scores, expected)[0, 1] > 0.999


def recipe_of(run):
    return tomllib.loads((run / "recipe.toml").read_text())


@pytest.fixture
def default_encoders(tmp_path, dinov2_folder, monkeypatch):
    write_image_text(reader := tmp_path / "encoder")
    monkeypatch.setattr(defaults, "IMAGE_TEXT_BACKBONE", str(reader))
    monkeypatch.setattr(defaults, "SMALL_BACKBONE", str(dinov2_folder))
    monkeypatch.setattr(defaults, "SMALL_SIDE", 0)
    return str(reader), str(dinov2_folder)


def test_the_default_encoders_get_lighter_as_the_time_gets_shorter(default_encoders, monkeypatch):
    dataset, (reader, small) = read_dataset(shape_images(24), shape_images(24, 1)), default_encoders

    def chosen(*too_slow):
        def cost(architecture, _):
            return ItemCost(1e15 if architecture.name in too_slow else 1, 1)

        monkeypatch.setattr(defaults.Images.encoders, "cost", cost)
        return make_plan("auto", {"image_size": 28}, dataset).recipe.backbone

    both = f"{reader}+{small}"
    assert [chosen(), chosen(both), chosen(both, reader)] == [both, reader, small]


def test_without_the_larger_encoder_the_smaller_serves(default_encoders, monkeypatch, capsys):
    monkeypatch.setattr(defaults, "IMAGE_TEXT_BACKBONE", "owner/not-cached")
    recipe = make_plan("auto", {}, read_dataset(shape_images(24), shape_images(24, 1))).recipe
    assert recipe.backbone == default_encoders[1] and "smaller encoder" in capsys.readouterr().err


@pytest.mark.usefixtures("small_batches")
def test_joined_encoders_each_give_their_own_features(default_encoders, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "IMAGE_TEXT_BACKBONE", default_encoders[0])
    monkeypatch.setattr(backbones, "IMAGE_TEXT_SIZE", 16)
    source = shape_images(24, side=28)

    def fitted(backbone, size):
        return acclimate.adapt(source, backbone=backbone, image_size=size, quiet=True)

    run = fitted("+".join(default_encoders), 28)
    each = [fitted(*one).embed(source[0]) for one in zip(default_encoders, (16, 28), strict=True)]
    # Alone, the smaller size is rounded to whole levels on the way.
    np.testing.assert_allclose(run.embed(source[0]), np.hstack(each), atol=0.02)
    for folder in default_encoders:
        shutil.rmtree(folder)
    assert acclimate.load(run.folder).predict(source[0]).equals(run.predict(source[0]))
    assert run.export(tmp_path / "model.onnx") < 1e-3


def test_an_encoders_flops_are_counted_once_whatever_its_revision(default_encoders):
    planned = backbones.describe("+".join(default_encoders)).architecture
    parts = [part | {"revision": "a"} for part in planned.options["parts"]]
    changes = {"revision": "a+a", "options": planned.options | {"parts": parts}}
    cost, counts = ENCODERS.cost(planned, LAYOUT), backbones._flops.cache_info().misses
    layout = LAYOUT.model_copy(update={"whites": (("I", 4095),), "aspect": 1.0})
    assert ENCODERS.cost(planned.model_copy(update=changes), layout) == cost
    assert backbones._flops.cache_info().misses == counts


def test_only_pretrained_encoders_are_joined(dinov2_folder):
    with pytest.raises(AcclimateError, match="must be pretrained"):
        backbones.describe(f"small-cnn+{dinov2_folder}")


@pytest.mark.usefixtures("small_batches")
def test_descriptions_stand_in_for_codes(cli, tmp_path, default_encoders):
    images, labels = shape_images(24)
    codes = pd.factorize(np.array(labels))[0].astype(str)
    named = write_folder(tmp_path / "named", images, labels)
    coded = write_folder(tmp_path / "coded", images, codes)

    (file := tmp_path / "classes.csv").write_text("label,description\n0,book\n1,pan\n2,oven\n")
    cli("adapt", coded, named, "--out", tmp_path / "run", "--class-descriptions", file, ok=True)
    recipe = recipe_of(tmp_path / "run")
    assert (recipe["backbone"], recipe["class_descriptions"]["1"]) == (
        "+".join(default_encoders),
        "pan",
    )
    assert "The class names alone" in (tmp_path / "run/report.html").read_text()


@pytest.fixture(scope="module")
def sentence_encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), hidden_size=64)


@pytest.mark.slow
def test_a_sentence_encoder_reads_the_descriptions_and_an_update_keeps_them(
    sentence_encoder, tmp_path
):
    def on_reviews(out, **options):
        return acclimate.adapt(
            reviews(60), reviews(40, 1), out, backbone=sentence_encoder, **options
        )

    run = on_reviews(tmp_path / "run", class_descriptions=OPINIONS)
    assert "joined" in run.summary["choice"]
    moved = reviews(40, 1).assign(text=lambda frame: frame["text"] + " book" * 9)
    updated = acclimate.update(run.folder, tmp_path / "updated", target=moved)
    assert list(acclimate.load(updated.folder)._model.encoder.class_vectors) == ["bad", "good"]
    unnamed = on_reviews(None, overrides={"class_names": False})
    assert "class names" not in unnamed.summary["choice"]


@pytest.mark.slow
def test_descriptions_that_cannot_be_used_are_not_passed_over_in_silence(capsys):
    source, _ = blob_tables()
    acclimate.adapt(source, class_descriptions={"cat": "a small cat", "Dog": "a big dog"})
    said = capsys.readouterr().err
    assert "descriptions are not used" in said and "'Dog'" in said
    with pytest.raises(AcclimateError, match="descriptions are for 'cow'"):
        acclimate.adapt(source, class_descriptions={"cow": "a cow"})


def test_the_encoder_whose_classes_carry_over_beats_one_that_only_knows_the_source():
    source, labels = with_a_shortcut(200, 0, shortcut=True)
    target, _ = with_a_shortcut(200, 1, shortcut=False)
    target[:, CLASSES:] = (
        np.random.default_rng(0).normal(size=(200, WIDTH - CLASSES))
        * np.r_[np.zeros(CLASSES), np.ones(WIDTH - 2 * CLASSES)]
    )
    parts = {"shortcut": slice(CLASSES, None), "meaning": slice(CLASSES), "noise": slice(8, None)}

    def sample_by(name):
        data = labelled_features(source[:, parts[name]], labels, CLASSES)
        return replace(data, target=target[:, parts[name]])

    assert best_encoder(list(parts), sample_by)[0] == "meaning"


@pytest.mark.slow
def test_a_list_of_backbones_leaves_the_best_in_the_recipe(cli, sentence_encoder, tmp_path):
    blind = write_encoder(tmp_path / "blind, with a comma", hidden_size=2)
    reviews(60).to_csv(source := tmp_path / "source.csv", index=False)
    assert acclimate.adapt(source, backbone=blind).classes == ["bad", "good"]
    blind, run = blind.rename(tmp_path / "blind"), tmp_path / "run"
    arguments = "--backbone", f"{blind}, {sentence_encoder}", "--set", "tfidf_width=0"
    cli("adapt", source, source, "--out", run, *arguments, ok=True)
    assert recipe_of(run)["backbone"] == str(sentence_encoder)
