"""Every recipe and kind of data on a GPU: CUDA if there is one, and otherwise a simulated one.

ACCLIMATE_TEST_DEVICE names another device to run them on, such as mps or simulated-mps.
"""

import os
import shutil
import signal
from contextlib import contextmanager, nullcontext
from typing import get_args

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from kinds import KINDS
from modalities.test_class_names import write_image_text
from network_samples import CLASSES, OwnNet, hazy, trained
from samples import TINY, blob_tables, prepared, shape_images
from signal_samples import write_whisper
from simulated_device import simulated
from sklearn.naive_bayes import GaussianNB
from text_samples import write_encoder

import acclimate
from acclimate.modalities.images.formats import ImageFormat
from acclimate.modalities.reading import read
from acclimate.models.formats import View, Views
from acclimate.models.networks.embedder import as_network
from acclimate.models.networks.hardware import pick_device
from acclimate.training import tuning
from acclimate.training.attacks import Attack
from acclimate.training.loop import Trainer
from acclimate.training.recipe import Runner, read_draft, recipe_names
from acclimate.training.stage import STAGES, State, Training, stage_type

USUAL_DEVICE = "cuda" if torch.cuda.is_available() else "simulated-cuda"
NAMED_DEVICE = os.environ.get("ACCLIMATE_TEST_DEVICE") or USUAL_DEVICE
DEVICE = NAMED_DEVICE.removeprefix("simulated-")
IS_SIMULATED = DEVICE != NAMED_DEVICE
METHODS = [name for name in STAGES if issubclass(stage_type(name), Training)]
ROUNDING = 0.02
"""In a probability. cuDNN's convolutions keep ten bits of each factor."""

pytestmark = pytest.mark.slow
needs_cuda = pytest.mark.skipif(NAMED_DEVICE != "cuda", reason="needs real CUDA")


@contextmanager
def on(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCLIMATE_DEVICE", device)
        yield


@pytest.fixture(scope="module", autouse=True)
def _on_the_device():
    with simulated(DEVICE) if IS_SIMULATED else nullcontext(), on(DEVICE):
        yield


def assert_same_on_the_cpu(run, inputs):
    assert run.module.device.type == DEVICE
    with on("cpu"):
        moved = acclimate.load(run.folder)
        assert moved.module.device.type == "cpu"
        expected = moved.predict_proba(inputs)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(run.predict_proba(inputs), expected, atol=ROUNDING)


@pytest.mark.parametrize("method", METHODS)
def test_training_lowers_the_loss(method):
    recipe, domains, model = prepared(method, {"steps": 40, "batch_size": 16, "width": 8})
    trainer = Trainer(recipe.stages[0], State(model, domains), Runner(recipe))
    batch = trainer.batch(0)
    losses = torch.stack([trainer.learn(batch, step)["loss"] for step in range(20)])
    assert losses.device.type == DEVICE and losses.isfinite().all()
    assert losses[-5:].mean() < losses[:5].mean()


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lars"])
def test_an_interrupted_stage_resumes(optimizer, tmp_path, monkeypatch, capsys):
    def batch(self, step, original=Trainer.batch):
        if step == 1:
            signal.raise_signal(signal.SIGINT)
        return original(self, step)

    recipe, domains, model = prepared("erm", {"train.optimizer": optimizer, "ema": 0.9})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "batch", batch)
        Runner(recipe, tmp_path).run(model, recipe.stages, domains)
    resumed, whole = (
        as_network(Runner(recipe, store).run(model, recipe.stages, domains).model).state_dict()
        for store in (tmp_path, None)
    )
    assert "at step 2 of" in capsys.readouterr().err
    torch.testing.assert_close(resumed, whole, atol=0.02, rtol=0.02)  # A GPU sums in any order.


@needs_cuda
@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_makes_the_host_wait(method):
    recipe, domains, model = prepared(method, {"ema": 0.9, "recolour": True})
    trainer = Trainer(recipe.stages[0], State(model, domains), Runner(recipe))
    trainer.learn(trainer.batch(0), 0)
    trainer.batches._ahead[1].result()
    trainer.batches._loader = None  # The loading thread does wait, for its own copies.
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = trainer.learn(trainer.batch(1), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss"].is_cuda and metrics["loss"].isfinite()


@pytest.mark.parametrize("view", get_args(View))
@pytest.mark.parametrize(("side", "channels"), [(32, 3), (64, 1)])
def test_a_view_of_images_is_the_one_that_the_cpu_makes(view, side, channels):
    layout = ImageFormat(size=side, channels=channels)
    rows = shape_images(96, side=side)[0][..., :channels].copy()
    views = Views(flip=True, shift=0.1, zoom=1.3, cutout=0.5, crop_area=0.3)
    if channels == 1:  # Among colour images, a GPU draws for all and a CPU for the grey ones.
        views = views.model_copy(update={"levels": 0.3, "scratch": 0.5, "recolour": True})
    made = []
    for device in (pick_device(), torch.device("cpu")):
        torch.manual_seed(0)
        made += layout.make_views(layout.to_inputs(rows, device), [view], views)
    assert made[0].device.type == DEVICE
    # Rounding can move a pixel across a threshold, as in solarising.
    assert ((made[0].cpu() - made[1]).abs() > 0.01).float().mean() < 0.01


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_an_attack_stays_in_its_ball_and_raises_the_loss(norm):
    _, domains, model = prepared("erm")
    model = as_network(model)
    images = model.to_inputs(domains.source.pool.take(np.arange(16)))
    labels = model(images).argmax(1)
    attacked = Attack(model, norm, 0.5).pgd(images, labels, 5, 0.2, random_start=True)
    sizes = (attacked - images).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1)
    assert attacked.device.type == DEVICE and sizes.max() <= 0.5 + 1e-4
    before, after = (
        torch.nn.functional.cross_entropy(model(batch), labels) for batch in (images, attacked)
    )
    assert after > before
    assert len(Attack(model, norm, 0).survivors(images, labels, 2, 1)) == 16


def write_resnet(folder):
    torch.manual_seed(0)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return folder


def write_dinov2(folder):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    Dinov2Model(Dinov2Config(**sizes, image_size=56)).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


ENCODERS = {
    "resnet": ("images", write_resnet, {"image_size": 32}),
    "dinov2": ("images", write_dinov2, {"image_size": 28}),
    "sentences": ("text", write_encoder, {"tfidf_width": 16}),
    "whisper": ("sound", write_whisper, {}),
}
BUILT_IN = {"table": {}, "sound": {"backbone": "log-mel"}, "series": {}}
RUNS = {
    **{f"trained {kind}": (kind, "stoc", None, KINDS[kind].overrides) for kind in KINDS},
    **{f"frozen {kind}": (kind, "frozen", None, keys) for kind, keys in BUILT_IN.items()},
    **{
        f"frozen {name}": (kind, "frozen", write, keys)
        for name, (kind, write, keys) in ENCODERS.items()
    },
}


def adapted(root, kind, recipe, write_backbone, keys):
    source, target = KINDS[kind].write(root)
    backbone = write_backbone and write_backbone(root / "backbone")
    options = {"recipe": recipe, "backbone": backbone, "overrides": keys}
    return acclimate.adapt(source, target, root / "run", **options), target


@pytest.fixture(scope="module", params=RUNS)
def case(request, tmp_path_factory, _on_the_device):
    """A run made on the device, and its target."""
    return adapted(tmp_path_factory.mktemp("case"), *RUNS[request.param])


def test_a_run_predicts_the_same_on_the_cpu(case):
    run, target = case
    saved = pd.read_csv(run.folder / "predictions.csv")["confidence"]
    np.testing.assert_allclose(run.predict(target)["confidence"], saved, atol=ROUNDING)
    assert_same_on_the_cpu(run, target)


def test_its_features_are_the_cpus(case):
    run, target = case
    with on("cpu"):
        expected = acclimate.load(run.folder).embed(target)
    errors = np.linalg.norm(run.embed(target) - expected, axis=1)
    assert (errors <= 0.02 * np.linalg.norm(expected, axis=1)).all()


def test_it_is_updated_and_monitored(case):
    run, target = case
    items = read(target, labelled=True, like=run.module.layout.kind)
    sheet = pd.DataFrame({"id": items.ids, "label": items.labels})
    new = acclimate.update(run.folder, labels=sheet)
    assert new.summary["cross_validated"] == len(items)
    assert acclimate.monitor(new.folder, target)["status"] == "ok"
    assert_same_on_the_cpu(new, target)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_a_pretrained_encoder_is_fine_tuned(encoder, tmp_path):
    kind, write, keys = ENCODERS[encoder]
    run, target = adapted(tmp_path, kind, "st", write, keys | {"steps": 3, "batch_size": 4})
    assert_same_on_the_cpu(run, target)


def adapted_network(recipe="network"):
    methods = [stage["method"] for stage in read_draft(recipe)["stages"]]
    keys = {"teacher": "none"} if "refine" in methods else {}
    keys |= {"steps": 2} if set(methods) & set(METHODS) else {}
    options = {"classes": CLASSES, "image_size": 16, "normalise": "none", "overrides": keys}
    target, network = hazy()[0], trained(OwnNet)
    return acclimate.adapt(
        shape_images(18), target, network=network, recipe=recipe, **options
    ), target


@pytest.mark.parametrize("name", sorted(set(recipe_names()) - {"auto", "tuned"}))
def test_a_named_recipe_predicts_the_same_on_the_cpu(name, tmp_path):
    draft, keys = read_draft(name), {"image_size": 16}
    if any(stage["method"] in METHODS for stage in draft["stages"]):
        keys |= {"steps": 2, "batch_size": 4}
    if draft.get("needs_network"):
        return assert_same_on_the_cpu(*adapted_network(name))
    if draft.get("pretrained"):
        keys["backbone"] = str(write_resnet(tmp_path))
    else:
        keys |= TINY | {"backbone": "small-cnn"}
    target = shape_images(12, 1, shifted=True)[0]
    run = acclimate.adapt(shape_images(18), target, recipe=name, overrides=keys)
    assert_same_on_the_cpu(run, target)


@pytest.mark.skipif(DEVICE == "cpu", reason="auto does not tune on a CPU")
@pytest.mark.parametrize("write", [write_resnet, write_dinov2])
def test_the_default_command_on_photos_tunes_the_encoder(write, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "failure", lambda _: None)
    monkeypatch.setattr("acclimate.selection.delivery.failure", lambda _: None)
    monkeypatch.setattr("acclimate.adapters.contrastive._is_useful", lambda *_: True)
    monkeypatch.setattr("acclimate.modalities.images.modality.SMALL_BACKBONE", str(write(tmp_path)))
    stages = tuning.TuneConfig(method="tune", contrastive_steps=2, self_training_steps=2)._stages()
    monkeypatch.setattr(tuning.TuneConfig, "_stages", lambda _: stages)
    target = shape_images(24, 1, shifted=True, side=56)[0]
    run = acclimate.adapt(shape_images(30, side=56), target, image_size=28)
    assert "tune-self-training" in (run.folder / "metrics.jsonl").read_text()
    frozen, tuned = (acclimate.load(run.folder, role) for role in ("baseline", "adapted"))
    assert not np.array_equal(frozen.embed(target), tuned.embed(target))
    assert_same_on_the_cpu(run, target)


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_the_class_names_are_embedded(family, tmp_path):
    write_image_text(tmp_path, family)
    run = acclimate.adapt(shape_images(18), backbone=tmp_path)
    assert run._model.encoder.vectors_of(run.classes).shape == (3, 16)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a device with a generator of its own")
def test_training_and_attacks_leave_the_callers_random_numbers_alone():
    generators = torch.get_device_module(DEVICE)
    generators.manual_seed(0)
    before = generators.get_rng_state()
    run = acclimate.adapt(shape_images(18), recipe="erm", overrides=TINY)
    run.evaluate(shape_images(3), attack="l2", epsilon=0.1)
    assert torch.equal(generators.get_rng_state(), before)


def test_a_robust_model_is_trained_attacked_and_transferred(folders):
    keys = TINY | {"steps": 10, "percent": 50}
    run = acclimate.adapt(*folders, recipe="pseudo-robust", overrides=keys)
    scores = [run.evaluate(folders[0], attack="linf", epsilon=epsilon) for epsilon in (0, 0.6)]
    assert scores[0]["robust_accuracy"] == scores[0]["accuracy"] >= scores[1]["robust_accuracy"]
    for options in ({"shrink": 8}, {"fine_tune": True, "overrides": {"steps": 4}}):
        assert_same_on_the_cpu(acclimate.transfer(run.folder, folders[1], **options), folders[1])


def test_a_table_run_with_every_option_gets_a_new_target():
    source, target = blob_tables()
    options = {"unknown": True, "metric": "f1", "baseline_predictions": target["label"].to_numpy()}
    run = acclimate.adapt(source, target, **options)
    assert run.evaluate(target)["accuracy"] > 0.9
    assert_same_on_the_cpu(acclimate.update(run.folder, target=source), source)


@pytest.mark.skipif(IS_SIMULATED, reason="puts nothing on the device")
@pytest.mark.parametrize("own", [None, GaussianNB()], ids=["alone", "with the user's model"])
def test_the_estimator_adapts(own):
    source, target = blob_tables()
    both = pd.concat([source, target.assign(label=None)])
    model = acclimate.AdaptiveClassifier(estimator=own)
    model.fit(both.drop(columns="label"), both["label"])
    assert model.score(target.drop(columns="label"), target["label"]) > 0.9


def test_the_exporter_is_given_a_model_on_the_cpu(case, tmp_path, monkeypatch):
    """The exporter itself takes seconds, and does the same whatever device the run is on."""

    def export(module, inputs, **_):
        assert all(output.is_cpu for output in module(*inputs))
        raise KeyboardInterrupt

    if isinstance(case[0].module.encoder, torch.nn.Identity):
        pytest.skip("a table's own columns are exported without torch")
    monkeypatch.setattr(torch.onnx, "export", export)
    with pytest.raises(KeyboardInterrupt):
        case[0].export(tmp_path / "model.onnx")


@pytest.mark.parametrize("kind", ["table"] if IS_SIMULATED else KINDS)
def test_a_model_on_the_device_is_exported(kind, tmp_path):
    run, _ = adapted(tmp_path, kind, "erm", None, KINDS[kind].overrides)
    assert run.export(tmp_path / "model.onnx") < 1e-4
    assert run.module.device.type == DEVICE


@needs_cuda
@pytest.mark.skipif(not shutil.which("cc"), reason="Triton needs a C compiler")
def test_a_compiled_run_predicts_the_same_on_the_cpu(folders):
    keys = TINY | {"steps": 20, "compile": True}
    run = acclimate.adapt(folders[0], recipe="erm", overrides=keys)
    assert_same_on_the_cpu(run, folders[1])


@needs_cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_share_a_run(folders):
    run = acclimate.adapt(*folders, recipe="stoc", devices=2, overrides=TINY)
    assert_same_on_the_cpu(run, folders[1])
