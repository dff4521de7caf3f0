"""One row is read by a quick route, which must give just what the general one does."""

import json
import warnings
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import acclimate
from acclimate import AcclimateError
from acclimate.deploy.operating_point import OperatingPoint
from acclimate.deploy.requests import CSV, JSON, Body, RowReader
from acclimate.deploy.serve.service import Options, Service

pytestmark = pytest.mark.slow
USUAL = {"key": "k1", "dose": 1.5, "age": 7, "share": "6%", "ward": "North", "day": "2024-03-05"}
CELLS = [None, float("nan"), 3, -0.25, 7.0, 1e300, 10**400, True, [1], "", " 2", "007", "1.200"]
CELLS += ["2,5", "few", "5%", " NEW_YORK ", "Y", "2025-01-31", "03/04/2024", "\ud83d", "x" * 200]
NAMES = [*USUAL, "label", "AGE", " ward ", "extra"]


@pytest.fixture(scope="module")
def run():
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({
        "key": [f"k{n}" for n in range(200)],
        "dose": generator.choice([0.5, 1.5, 4, np.nan], 200),
        "age": generator.integers(0, 90, 200),
        "share": generator.choice(["5%", "7%", "30%"], 200),
        "ward": generator.choice(["North", "new york", "7"], 200),
        "day": pd.date_range("2023-01-01", periods=200, freq="4D").strftime("%Y-%m-%d"),
    })  # fmt: skip
    score = (rows.age > 40) * 1 + (rows.ward == "7") + rows.dose.isna() + (rows.day > "2024")
    return acclimate.adapt((rows, score.clip(0, 2)), id_column="key", task="classification")


@pytest.fixture(scope="module")
def service(run):
    options = Options(run.folder, "delivered", OperatingPoint(), True, 10**6, None)
    return Service(options, options.endpoint())


def outcome(predict):
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            table = pd.DataFrame(found := predict())
            found = table.to_json(), table.dtypes.to_dict(), getattr(found, "attrs", None)
        except (AcclimateError, OverflowError) as error:
            found = str(error)
    return found, [str(one.message) for one in said]


@settings(max_examples=120, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(CELLS), max_size=2),
    st.sampled_from([None, None, None, "key", "age", "ward"]),
)
def test_the_quick_route_gives_what_the_general_one_does(run, service, changes, left_out):
    row = {name: cell for name, cell in USUAL.items() if name != left_out} | changes
    inputs = [row]
    if not any(cell in ("\ud83d", 10**400) for cell in changes.values()):
        inputs.append(pd.DataFrame([row], index=[41]))
    for one in inputs:
        quick = outcome(predict := partial(run.predict, one, probabilities=True))
        if not run._endpoint.row_reader.read_input(one, warns_of_ids=True):
            continue  # That was the general route already.
        quick_proba = outcome(predict_proba := partial(run.predict_proba, one))
        with patch.object(RowReader, "read", return_value=None):
            assert (quick, quick_proba) == (outcome(predict), outcome(predict_proba))
    bodies = [Body(JSON, json.dumps({"dataframe_records": [row]}).encode())]
    bodies += [Body(CSV, frame.to_csv(index=False).encode()) for frame in inputs[1:]]
    with warnings.catch_warnings(action="ignore"):
        for body in bodies:
            if read := service.single_row(body):
                assert service.answer_rows([read]) == [service.answer(body)]


def test_an_ordinary_row_takes_the_quick_route(clinic, doses, rows):
    for run in (clinic, doses):
        expected = run.predict(rows[:3])
        with patch("acclimate.deploy.endpoint.predictions_of", None):
            found = pd.concat([run.predict(rows[n : n + 1]) for n in range(3)], ignore_index=True)
            assert len(run.predict(rows.iloc[0].to_dict())) == 1
        pd.testing.assert_frame_equal(found, expected)


def test_a_row_with_a_warning_takes_it_too(clinic, capsys):
    with patch("acclimate.deploy.endpoint.predictions_of", None):
        assert clinic.predict_proba({"age": 71, "dose": 0.5, "ward": "west"}).shape == (1, 2)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'west'" in warning
