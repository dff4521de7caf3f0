"""The contract that every method in the name table keeps."""

import copy
import os
import signal

import pytest
import torch
from samples import prepared

from acclimate.errors import CollapseError
from acclimate.research.contract import check_gradients
from acclimate.training.loop import Trainer, check_for_collapse, learning_rate, train
from acclimate.training.recipe import Runner
from acclimate.training.stage import STAGES, State, Training, stage_type

METHODS = [name for name in STAGES if issubclass(stage_type(name), Training)]

EXTRAS = {
    "swav": {"pretrain.queue": 16, "pretrain.local_crops": 1, "pretrain.optimizer": "lars"},
    "fixmatch": {"balance": 1, "threshold": 0.3, "target_norm": True, "train.optimizer": "sgd"},
}


def trainer_for(method, overrides=None, table=False):
    recipe, domains, model = prepared(method, EXTRAS.get(method, {}) | (overrides or {}), table)
    return lambda: Trainer(recipe.stages[0], State(model, domains), Runner(recipe))


@pytest.mark.slow
@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_every_trained_parameter_gets_a_finite_gradient(method, table):
    if table and method == "adversarial":
        pytest.skip("attacks work on pixels")
    trainer = trainer_for(method, table=table)()
    check_gradients(trainer)
    trains_head = trainer.stage.fits_classes and not trainer.stage.keeps_head
    assert (trainer.model.head.weight.grad is not None) == trains_head


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_an_interrupted_stage_resumes_bit_exactly(method, tmp_path):
    new_trainer = trainer_for(method, {"steps": 12, "ema": 0.9})
    whole, stopped, resumed = new_trainer(), new_trainer(), new_trainer()
    history = train(whole, "whole")

    def interrupting(step, batch=stopped.batch):
        if step == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return batch(step)

    stopped.batch = interrupting
    with pytest.raises(KeyboardInterrupt):
        train(stopped, "stopped", tmp_path / "checkpoint")
    steps = []
    resumed.batch = lambda step, batch=resumed.batch: steps.append(step) or batch(step)
    assert train(resumed, "resumed", tmp_path / "checkpoint") == history
    assert steps == [7, 8, 9, 10, 11]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_training_lowers_the_loss(method):
    settings = {"steps": 40, "batch_size": 16, "optimizer": "adamw", "tones": 0}
    recipe, domains, model = prepared(method, settings)
    history = train(Trainer(recipe.stages[0], State(model, domains), Runner(recipe)), method)
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize(
    ("method", "overrides"), [("probe", {}), ("fixmatch", {"freeze_encoder": True})]
)
def test_a_frozen_encoder_keeps_its_weights_and_statistics(method, overrides):
    trainer = trainer_for(method, overrides)()
    before = copy.deepcopy(trainer.model)
    train(trainer, method)
    torch.testing.assert_close(
        trainer.model.encoder.state_dict(), before.encoder.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(trainer.model.head.weight, before.head.weight)


def test_bfloat16_gives_true_gradients_where_a_map_is_narrower_than_the_stride():
    """At 16 px, the last stage of a ResNet starts from one pixel, which only the centre sees."""
    resnet = {"backbone": "resnet10t", "pretrained": False, "small_stem": False, "image_size": 16}
    trainer = trainer_for("erm", resnet | {"bfloat16": True})()
    for step in range(3):
        trainer.learn(trainer.batch(step), step)
        gradient = trainer.model.encoder.layer4[0].conv1.weight.grad
        assert gradient.isfinite().all()
        assert gradient.count_nonzero() == gradient[..., 1, 1].count_nonzero()
    assert gradient.any()
    trainer.finish()
    assert not any(part._forward_hooks for part in trainer.model.modules())


def test_swav_prototypes_stay_frozen_at_first():
    trainer = trainer_for("swav", {"freeze_prototypes": 0.5})()
    for step, moves in ((1, False), (2, True)):
        trainer.method(trainer.batch(step))[0].backward()
        assert bool(trainer.method.prototypes.grad.any()) == moves


def test_source_only_pretraining_never_loads_a_target_image():
    trainer = trainer_for("simclr", {"pretrain.pool": "source"})()
    assert not set(trainer.batches.pools["unlabelled"].keys) & set(trainer.domains.target.keys)


def test_patience_stops_a_stage_whose_loss_has_stopped_falling():
    trainer = trainer_for("simclr", {"steps": 150, "learning_rate": 1e-12, "patience": 2})()
    assert train(trainer, "simclr")[-1]["step"] < 150


def test_the_thirds_schedule_divides_by_ten_twice():
    stage = stage_type("erm")(
        method="erm", steps=90, learning_rate=0.1, schedule="thirds", warmup=0
    )
    assert [learning_rate(stage, step) for step in (29, 30, 60)] == pytest.approx(
        [0.1, 0.01, 0.001]
    )


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ({"loss": float("nan")}, "not finite"),
        ({"loss": 4.6, "uniform_loss": 4.605}, "uniform"),
        ({"loss": 1, "feature_spread": 0}, "same features"),
        ({"loss": 1, "largest_share": 0.99}, "one class took 99%"),
    ],
)
def test_collapse_is_named_with_a_remedy(metrics, cause):
    with pytest.raises(CollapseError, match=f"{cause}.*--set train"):
        check_for_collapse([{"step": step} | metrics for step in (200, 210, 220)], "train", 0.3)


def test_a_loss_that_lingers_near_guessing_is_no_collapse():
    gaps = [0.0] * 8 + [-0.06, -0.02, -0.04, -0.01] * 3 + [-0.01] * 3
    history = [
        {"step": 10 * (n + 1), "loss": 4.605 + gap, "uniform_loss": 4.605}
        for n, gap in enumerate(gaps)
    ]
    check_for_collapse(history, "pretrain", 0.1)
    stuck = [history[-1] | {"step": step} for step in range(240, 370, 10)]
    with pytest.raises(CollapseError, match="too little in common"):
        check_for_collapse(history + stuck, "pretrain", 0.1)


def test_fixmatch_has_the_loss_and_gradient_of_its_definition():
    """Against Algorithm 1 of Sohn et al. 2020, item by item and with no fused loss."""
    keys = {"balance": 0, "unlabelled_weight": 0.7, "target_norm": False}
    trainer = trainer_for("fixmatch", keys)()
    batch, model = trainer.batch(1), copy.deepcopy(trainer.model)
    (labelled,), (weak, strong) = batch.views["labelled"], batch.views["unlabelled"]
    logits = model(torch.cat([labelled, strong]))
    surprise = logits.exp().sum(1, keepdim=True).log() - logits
    expected = sum(surprise[n, label] for n, label in enumerate(batch.labels)) / len(labelled)
    guesses = model(weak).detach().softmax(1)
    threshold = float(guesses.amax(1).quantile(0.45))
    for n, guess in enumerate(guesses):
        if guess.max() >= threshold:
            expected = expected + 0.7 * surprise[len(labelled) + n, guess.argmax()] / len(weak)
    expected.backward()

    trainer.method.config = trainer.stage.model_copy(update={"threshold": threshold})
    loss, metrics = trainer.method(batch)
    loss.backward()
    assert 0.3 < metrics["pseudo_label_use"] < 0.7
    torch.testing.assert_close(loss, expected)
    for ours, plain in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, plain.grad, atol=1e-5, rtol=1e-4)


def test_a_slow_start_or_a_one_sided_task_is_no_collapse():
    early = [{"step": step, "loss": 1, "largest_share": 1} for step in (10, 20, 30)]
    one_sided = [{"step": step, "loss": 1, "largest_share": 0.97} for step in (200, 210, 220)]
    assert (
        check_for_collapse(early, "train", 0.3)
        is check_for_collapse(one_sided, "train", 0.96)
        is None
    )
