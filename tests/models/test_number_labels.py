import numpy as np
import pytest
from number_samples import houses

from acclimate import AcclimateError
from acclimate.data.options import Reading
from acclimate.modalities.reading import read, read_dataset
from acclimate.models.tasks.choice import task_for
from acclimate.models.tasks.regression import Regression, conformal_reach

NUMBERS = np.arange(1, 31) + 0.25
generator = np.random.default_rng(0)


def dataset(labels, task="regression"):
    return read_dataset(houses(len(labels)).assign(label=labels), None, reading=Reading(task=task))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["{} mg", "${}", "{}%", "comma"])
def test_labels_are_read_however_they_are_written(form):
    written = [str(n).replace(".", ",") if form == "comma" else form.format(n) for n in NUMBERS]
    found = dataset(written, task=None)
    assert np.array_equal(found.task.encode(found.sources[0]), NUMBERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "unit", "cause"),
    [
        ("", "", "no label"),
        ("NA", "", "missing value"),
        ("inf", "", "infinite"),
        ("1e308", "", "finite"),
        ("high", "", "not a number"),
        ("<0.5", "", "bound"),
        ("3 g", " mg", "another unit"),
    ],
)
def test_a_bad_label_is_named_by_its_row(cell, unit, cause):
    labels = [f"{number}{unit}" for number in NUMBERS]
    labels[7] = cell
    with pytest.raises(AcclimateError, match=f"ata row 8 .*{cause}"):
        dataset(labels)


def test_a_constant_label_is_refused():
    with pytest.raises(AcclimateError, match=r"Every label .* is '5\.5'"):
        dataset([5.5] * 30)


@pytest.mark.parametrize(
    ("labels", "task", "is_doubted"),
    [
        (generator.poisson(10, 1500), "classification", True),
        (np.resize(np.arange(40) ** 2, 400), "classification", True),
        (np.resize(np.arange(100), 1000), "classification", False),
        (np.resize([0.5, 1.5, 2.5], 90), "classification", False),
        (generator.normal(size=100), "regression", False),
    ],
)
def test_whole_numbers_stay_classes_with_a_word_if_they_look_like_amounts(labels, task, is_doubted):
    found, notices = task_for(read(houses(len(labels)).assign(label=labels), labelled=True), None)
    assert found.name == task and any("--task regression" in n for n in notices) == is_doubted


def test_conformal_intervals_hold_their_level_and_follow_the_weights():
    draws = np.random.default_rng(1).normal(size=(2000, 20))
    held = [abs(row[0]) <= conformal_reach(row[1:], 0.9) for row in draws]
    assert np.mean(held) == pytest.approx(0.9, abs=0.02)
    errors = np.arange(100.0)
    assert conformal_reach(errors, 0.5, errors**2) > conformal_reach(errors, 0.5) + 20


def test_an_interval_lies_around_a_prediction_that_was_raised_to_zero():
    table = Regression(reach=2, is_signed=False).table(np.arange(1), np.array([[-5.0]]), None)
    assert table[["label", "low", "high"]].to_numpy().tolist() == [[0, 0, 2]]
