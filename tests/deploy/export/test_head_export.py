"""Every kind of head gives the same scores in NumPy, in torch and in an ONNX graph."""

import numpy as np
import onnxruntime
import pytest
from lightgbm import LGBMClassifier

from acclimate.deploy.export import graph
from acclimate.models import heads

WIDTH, CLASSES, ANCHORS = 6, 3, 7
GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return GENERATOR.normal(size=shape).astype(np.float32)


def linear(outputs=CLASSES, width=WIDTH):
    return heads.Linear(normal(outputs, width), normal(outputs))


def rows(count):
    """A number, the flag for its gaps, and four categories."""
    is_missing = GENERATOR.random(count) < 0.2
    one_hot = GENERATOR.integers(-1, 4, count)[:, None] == np.arange(4)
    return np.c_[np.where(is_missing, 1, normal(count)), is_missing, one_hot].astype(np.float32)


def trees(saw_gaps):
    layout = np.array([0]), np.array([[2, 6]]), np.array([[0, 1]])
    source = rows(300)
    source[:, 1] *= saw_gaps
    labels = (source @ [0, 1, 0, 1, 2, 1] + (source[:, 0] > 0.5)) % CLASSES
    model = LGBMClassifier(n_estimators=4, min_data_per_group=5, verbosity=-1, n_jobs=1)
    model.fit(heads.NativeRows(*layout)(source), labels, categorical_feature=[1])
    return heads.Trees(model.booster_.model_to_string(), CLASSES, *layout)


def novelty():
    means, landmarks = (heads.on_sphere(normal(count, 2)) for count in (CLASSES, ANCHORS))
    placing = normal(WIDTH), normal(WIDTH), normal(WIDTH, 2), 1.5
    signs = abs(normal(ANCHORS, 2))
    return heads.Novelty(*placing, means, landmarks, signs, 0.5, 0.7, 0.9, [-2.0, -1.0], 1.0)


def gaussian_process():
    spaces = normal(3, WIDTH, 2), normal(3, ANCHORS, 2), abs(normal(3, 2))
    votes = normal(2 * CLASSES), normal(ANCHORS, 2 * CLASSES)
    fit = [[0.5], [0.5]], normal(heads.KERNELS, ANCHORS, CLASSES) / 50, normal(CLASSES) / 5, 1.2
    parts = linear(), linear(CLASSES - 1)
    return heads.GaussianProcessHead(*normal(2, WIDTH), *spaces, *votes, *fit, parts=parts)


def residual():
    process = *normal(3, WIDTH), normal(ANCHORS, WIDTH), 0.1, normal(ANCHORS)
    return heads.ResidualHead(*normal(2, 2), 0.3, *process, parts=(linear(1), linear(1)))


def kernel():
    placing = normal(WIDTH).clip(0), normal(WIDTH), normal(WIDTH, 2)
    landmarks, last = heads.on_sphere(normal(ANCHORS, 2)), linear(width=3 + ANCHORS)
    return heads.KernelHead(*placing, landmarks, 4.0, last.weight, last.bias)


HEADS = [
    linear(),
    heads.BoundedLinear(normal(2, WIDTH), normal(2), -np.ones(WIDTH), *abs(normal(2, WIDTH))),
    heads.LogScale(np.array([0.5, 0, 0, 0, 2, 0]), parts=(linear(),)),
    heads.Blend((0.3, 0.7), *normal(2, WIDTH), parts=(linear(1), linear(1))),
    heads.Mixture((0.3, 0.7), *normal(2, 2, WIDTH), 0.8, normal(3), parts=(linear(), kernel())),
    heads.Gated(*normal(2, WIDTH), parts=(linear(2, 2 * WIDTH), linear(), linear())),
    heads.EstimatorScores(2),
    heads.OpenSet([0.0, 0.0, 0.0, 1.0], parts=(linear(), novelty())),
    kernel(),
    gaussian_process(),
    residual(),
    novelty(),
    trees(saw_gaps=True),
    trees(saw_gaps=False),
    trees(saw_gaps=True).for_tensors(),
]
each_head = pytest.mark.parametrize("head", HEADS, ids=lambda head: head.kind)


def test_every_kind_is_tried():
    assert {head.kind for head in HEADS} == set(heads.HEADS)


@each_head
def test_in_onnx(head):
    feeds = {"features": rows(50)}
    inputs = graph.inputs_like(feeds, {})
    scores = graph.with_tree_operators(head).scores(inputs["features"])
    model = graph.built(inputs, {"scores": scores}, "model/")
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, head.all_scores(feeds["features"]), 1e-4, 1e-4)


@each_head
def test_in_torch(head):
    torch = pytest.importorskip("torch")
    from acclimate.models.networks.network import as_module

    features = rows(50)
    found = as_module(head)(torch.from_numpy(features)).detach()
    np.testing.assert_allclose(found, head.all_scores(features), 1e-4, 1e-4)
