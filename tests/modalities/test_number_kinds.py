"""A number is learnt from every kind of data."""

import numpy as np
import pandas as pd
import pytest
import soundfile
from kinds import KINDS
from number_samples import coverage, error
from PIL import Image
from signal_samples import tone

import acclimate

pytestmark = pytest.mark.slow
COUNT = 40


def _listed(root, labels, suffix, write):
    root.mkdir()
    paths = [f"{number}.{suffix}" for number in range(len(labels))]
    for path, label in zip(paths, labels, strict=True):
        write(root / path, label)
    pd.DataFrame({"path": paths, "label": labels}).to_csv(root / "items.csv", index=False)
    return root / "items.csv"


def _images(root, labels):
    def write(path, label):
        pixels = np.zeros((32, 32, 3), np.uint8)
        pixels[: round(3 * label)] = 200
        Image.fromarray(pixels).save(path)

    return _listed(root, labels, "png", write)


def _sound(root, labels):
    def write(path, label):
        soundfile.write(path, label / 10 * tone(500) + 0.3 * tone(1500, seed=1), 8000)

    return _listed(root, labels, "wav", write)


def _series(root, labels):
    noise = np.random.default_rng(0).normal(0, 0.1, (len(labels), 2, 32))
    series = labels[:, None, None] * np.sin(np.arange(32)) + noise
    np.savez(root.with_suffix(".npz"), series=series, labels=labels)
    return root.with_suffix(".npz")


def _text(root, labels):
    praise = ["fine", "good", "great", "lovely", "superb", "best", "perfect", "ideal", "flawless"]
    texts = ["this thing was " + " ".join(praise[: round(label)]) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels})


@pytest.mark.parametrize("write", [_images, _sound, _series, _text])
def test_a_number_is_learnt_and_the_saved_run_predicts_it(write, tmp_path):
    known, truth = np.random.default_rng(0).uniform(1, 9, (2, COUNT)).round(2)
    source, target = write(tmp_path / "source", known), write(tmp_path / "target", truth)
    backbone = KINDS[write.__name__[1:]].backbone(tmp_path)
    acclimate.adapt(source, target, tmp_path / "run", backbone=backbone, quiet=True)
    table, truth = pd.read_csv(tmp_path / "run/predictions.csv"), pd.DataFrame({"label": truth})
    assert error(table, truth) < 0.6 and coverage(table, truth) > 0.6
    again = acclimate.load(tmp_path / "run").predict(target)
    assert np.allclose(again[["label", "low", "high"]], table[["label", "low", "high"]], atol=1e-3)
