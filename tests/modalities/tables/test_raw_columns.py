"""Columns are described as they came, before gaps are filled."""

import numpy as np
import pandas as pd
import pytest

from acclimate import AcclimateError
from acclimate.data.changes import change, column_changes
from acclimate.modalities.reading import read, sampled_columns
from acclimate.modalities.tables.learning import learn_format
from acclimate.store.feed import load_columns, save_columns
from acclimate.store.run import Run

COUNT = 300
SOURCE = pd.DataFrame(
    {
        "chol": np.linspace(200.1, 280.1, COUNT),
        "fbs": np.resize([0, 0, 1], COUNT),
        "latitude": np.linspace(51.50, 51.52, COUNT),
        "rate": np.resize([0.1, 0.2, 0.7], COUNT),
        "claims": np.resize([0] * 9 + [10], COUNT),
        "city": np.resize(["New York", "Oslo", "Oslo"], COUNT),
        "day": pd.date_range("2020-01-01", periods=COUNT),
    }
)


def columns(*frames, source=SOURCE):
    inputs = [read(frame, labelled=False, like="table") for frame in frames]
    return sampled_columns(inputs, learn_format(source, "the source"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cells", "before", "after"),
    [
        ("chol", np.nan, "240 (220 to 260)", "missing"),
        ("fbs", np.resize([0, 1, None, None], COUNT), "33% ones", "50% ones, 50% missing"),
        ("latitude", 51.54, "51.51 (51.505 to 51.515)", "51.54 (51.54 to 51.54)"),
        ("claims", SOURCE["claims"] * 9, "0 (0 to 0), mean 1", "0 (0 to 0), mean 9"),
        ("city", np.resize(["OSLO", "La Paz"], COUNT), "0% La Paz", "50% La Paz; new: La Paz"),
        ("city", "new_york", "33% New York", "100% New York"),
        ("city", None, "0% empty", "100% empty"),
        ("day", pd.NaT, "100% dated", "0% dated"),
    ],
)
def test_a_changed_column_in_words(name, cells, before, after):
    found = change(name, columns(SOURCE)[name], columns(SOURCE.assign(**{name: cells}))[name])
    assert (found.before, found.after) == (before, after)


def test_what_the_model_cannot_tell_apart_has_not_changed():
    target = SOURCE.assign(
        rate=SOURCE["rate"] + 0.0001,
        city=SOURCE["city"].str.upper(),
        fbs=SOURCE["fbs"].map({0: "no", 1: "yes"}),
        day=SOURCE["day"] + pd.Timedelta(days=900),
    )
    assert {one.distance for one in column_changes(columns(SOURCE), columns(target))} == {0}


def test_a_saved_sample_still_knows_the_categories_that_it_left_out(tmp_path):
    towns = pd.DataFrame({"town": ["Oslo"] * 20_000 + [f"Town {n}" for n in range(50)]})
    save_columns(Run(tmp_path), "source", columns(towns[:15_000], towns[15_000:], source=towns))
    before = load_columns(Run(tmp_path), "source")["town"]
    assert len(before) == 2000 and before.nunique() < 20
    assert "new" not in change("town", before, columns(towns[-50:], source=towns)["town"]).after
    assert load_columns(Run(tmp_path), "target") == {}
    (tmp_path / "source_columns.arrow").write_bytes(b"damaged")
    with pytest.raises(AcclimateError, match="damaged"):
        load_columns(Run(tmp_path), "source")
