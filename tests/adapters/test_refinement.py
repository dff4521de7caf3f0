"""Refining a network's labels on another encoder's features."""

from dataclasses import replace

import numpy as np
import pytest
from samples import blobs

from acclimate.adapters.refinement import CONTRADICTED, SecondOpinion, refined

FEATURES, TRUTH = blobs([60, 60, 60])
CODES, NOISE = np.eye(3)[TRUTH], np.random.default_rng(0).normal(size=(2, 180, 3))
BIASED = 1.5 * CODES + NOISE[0] + [1.5, 0, 0]


def accuracy(scores):
    return np.mean(scores.argmax(1) == TRUTH)


def test_clusters_and_then_class_names_each_mend_a_biased_network():
    alone, _ = refined(BIASED, BIASED, SecondOpinion(FEATURES))
    named, obstacle = refined(BIASED, BIASED, SecondOpinion(FEATURES, 3 * CODES + NOISE[1]))
    assert accuracy(BIASED) + 0.1 < accuracy(alone) < accuracy(named) - 0.05
    assert obstacle is None and named.sum(1) == pytest.approx(1, abs=1e-4)


def test_names_that_contradict_the_network_are_an_obstacle():
    misleading = SecondOpinion(FEATURES, 3 * np.roll(CODES, 1, 1) + NOISE[1])
    assert refined(BIASED, BIASED, misleading)[1] == CONTRADICTED
    chances, obstacle = refined(BIASED, BIASED, replace(misleading, by_source=CODES))
    assert obstacle is None and accuracy(chances) > 0.9


def test_a_network_that_the_shift_has_saturated_is_mended_by_its_batch_norm_copy():
    saturated, renormalised = 0.1 * CODES + [12, 0, 0], 4 * CODES + NOISE[0]
    assert accuracy(refined(saturated, renormalised, SecondOpinion(FEATURES))[0]) > 0.9


def test_a_network_that_says_the_same_of_every_item_keeps_its_answer():
    constant = np.tile([0.0, 1, 0], (180, 1))
    chances, _ = refined(constant, constant, SecondOpinion(FEATURES))
    assert np.isfinite(chances).all() and (chances.argmax(1) == 1).all()
