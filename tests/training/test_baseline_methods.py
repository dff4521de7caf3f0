"""The baselines' losses and gradients, against their papers' formulas written out item by item."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from samples import prepared
from torch import nn

from acclimate import AcclimateError, attacks, methods
from acclimate.training.loop import Trainer
from acclimate.training.recipe import Runner
from acclimate.training.stage import State

PROGRESS, WEIGHT = 0.2, 0.7
STRENGTH = WEIGHT * math.tanh(5 * PROGRESS)


def built(kind, width=6, classes=3, **keys):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(5, width), nn.LayerNorm(width), nn.Tanh())
    method = kind.of(encoder, nn.Linear(width, classes), **keys)
    source, plain, target = 2 * torch.randn(3, 8, 5)
    views = {"labelled": [source], "unlabelled": [target[:7] + 1]}
    if kind is methods.NoisyStudent:
        views["unlabelled"].insert(0, plain[:7])
    return method, methods.Batch(views, torch.arange(8) % classes, PROGRESS)


def surprise(model, batch):
    chances = model(batch.views["labelled"][0]).softmax(1)
    return -sum(row[label].log() for row, label in zip(chances, batch.labels, strict=True)) / 8


def assert_gradients(loss, expected, module):
    weights = [one for one in module.parameters() if one.requires_grad]
    found = (torch.autograd.grad(one, weights, retain_graph=True) for one in (loss, expected))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-6)


def assert_adversarial(method, batch, seen, weight=lambda _: 1):
    """The discriminator descends the domain loss, and the encoder ascends it."""
    confusion = 0
    for name, truth in (("labelled", 0), ("unlabelled", 1)):
        items = batch.views[name][0]
        for item in items:
            chance = method.discriminator(seen(item)[None]).sigmoid()[0]
            share = weight(item) / sum(map(weight, items)) / 2
            confusion -= share * (chance if truth else 1 - chance).log()
    loss, supervised = method(batch)[0], surprise(method.model, batch)
    torch.testing.assert_close(loss, supervised + confusion)
    assert_gradients(loss, confusion, method.discriminator)
    assert_gradients(loss, supervised - STRENGTH * confusion, method.model)


def test_dann():
    method, batch = built(methods.DANN, weight=WEIGHT)
    assert_adversarial(method, batch, method.model.encoder)


@pytest.mark.parametrize("width", [6, 1400])
@pytest.mark.parametrize("by_entropy", [False, True])
def test_cdan(width, by_entropy):
    method, batch = built(methods.CDAN, width, weight=WEIGHT, entropy_weights=by_entropy)

    def chances(item):
        return method.model(item).softmax(0).detach()

    def seen(item):
        features = method.model.encoder(item)
        if width * 3 <= 4096:
            return torch.kron(chances(item), features)
        return (features @ method.of_features) * (chances(item) @ method.of_classes) / 32

    def weight(item):
        return 1 + (-torch.distributions.Categorical(chances(item)).entropy()).exp() * by_entropy

    assert_adversarial(method, batch, seen, weight)


def test_deep_coral():
    method, batch = built(methods.DeepCORAL, weight=50)

    def covariance(name):
        rows = method.model.encoder(batch.views[name][0])
        total = rows.sum(0, keepdim=True)
        return (rows.T @ rows - total.T @ total / len(rows)) / (len(rows) - 1)

    distance = torch.linalg.norm(covariance("labelled") - covariance("unlabelled")) ** 2 / (4 * 36)
    loss, expected = method(batch)[0], surprise(method.model, batch) + 50 * distance
    torch.testing.assert_close(loss, expected)
    assert_gradients(loss, expected, method)


def test_noisy_student():
    teacher = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    method, batch = built(methods.NoisyStudent, teacher=teacher, dropout=0)
    (plain, noised), before = batch.views["unlabelled"], copy.deepcopy(teacher).eval()
    soft = before(plain).softmax(1).detach()
    threshold = float(soft.amax(1).quantile(0.4))
    method.config = method.config.model_copy(update={"threshold": threshold})
    expected = surprise(method.model, batch)
    for label, item in zip(soft, noised, strict=True):
        if label.max() >= threshold:
            expected = expected - label @ method.model(item).log_softmax(0) / 7
    loss = method(batch)[0]
    torch.testing.assert_close(loss, expected)
    assert_gradients(loss, expected, method.model)
    torch.testing.assert_close(teacher.state_dict(), before.state_dict())


def test_the_student_starts_afresh_and_its_teacher_never_changes():
    recipe, domains, fresh = prepared("noisy-student")
    taught = prepared("noisy-student", {"seed": 1})[2]
    trainer = Trainer(recipe.stages[0], State(taught, domains, untaught=fresh), Runner(recipe))
    assert (trainer.model.head.weight.detach().numpy() == fresh.head.weight).all()
    trainer.learn(trainer.batch(0), 0)
    found = trainer.method.teacher.encoder.state_dict()
    torch.testing.assert_close(found, taught.encoder.network.encoder.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [methods.SHOT, methods.TENT])
def test_shot_and_tent(kind):
    method, batch = built(kind)
    chances = method.model(batch.views["unlabelled"][0]).softmax(1)
    expected = torch.distributions.Categorical(chances).entropy().mean()
    if kind is methods.SHOT:  # The paper's form: the divergence from equal shares, less log K.
        uniform = torch.full((3,), 1 / 3)
        expected += F.kl_div(uniform.log(), chances.mean(0), reduction="sum") - math.log(3)
    loss = method(batch)[0]
    torch.testing.assert_close(loss, expected)
    assert_gradients(loss, expected, method)
    assert not method.model.head.weight.requires_grad
    assert method.model.encoder[0].weight.requires_grad == (kind is methods.SHOT)


@pytest.mark.parametrize(("norm", "order", "dual"), [("l2", 2, 2), ("linf", math.inf, 1)])
def test_the_public_attacks_find_a_linear_models_exact_margin(norm, order, dual):
    torch.manual_seed(0)
    model, inputs = nn.Linear(6, 2).train(), 0.4 + 0.2 * torch.rand(200, 6)
    model.bias.data -= model(inputs).mean(0).detach()
    logits, direction = model(inputs).detach(), (model.weight[1] - model.weight[0]).detach()
    labels, margins = logits.argmax(1), logits.diff().abs()[:, 0] / direction.norm(dual)
    epsilon = float(margins.quantile(0.5))
    attacked = attacks.pgd(model, inputs, labels, epsilon, norm)
    assert (attacked - inputs).norm(order, dim=1).max() <= epsilon + 1e-6
    assert torch.equal(model(attacked).argmax(1) == labels, margins > epsilon)
    assert torch.equal(attacks.is_robust(model, inputs, labels, epsilon, norm), margins > epsilon)
    with pytest.raises(AcclimateError, match="from 0 to 1"):
        attacks.pgd(model, inputs - 0.5, labels, epsilon, norm)
    assert model.training and model.weight.grad is None
