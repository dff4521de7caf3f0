"""A short table skips pandas, and must be read just as a long one is."""

import warnings

import numpy as np
import pandas as pd
import pytest

from acclimate import AcclimateError
from acclimate.modalities.tables import encoding
from acclimate.modalities.tables.encoding import encode
from acclimate.modalities.tables.learning import learn_format

SOURCE = {
    "dose": ["1.5", "2", "", "7.25"],
    "price": ["1,5", "2,25", "3", "4"],
    "share": ["5%", "7%", "8%", "9%"],
    "ward": ["North", "new york", "", "7"],
    "smokes": ["yes", "no", "no", "yes"],
}
LAYOUT = learn_format(pd.DataFrame(SOURCE), "source")
USUAL = {"dose": [1.5, 2], "price": [1, 2], "share": ["5%", "6%"], "ward": ["North", None]}
USUAL["smokes"] = ["no", "yes"]


def outcome(frame):
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            result = encode(frame, LAYOUT, "target").tolist()
        except AcclimateError as error:
            result = str(error)
    return result, [str(one.message) for one in said]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dose": ["-3.25", ""]},
        {"dose": [None, None]},
        {"dose": [np.nan, 3]},
        {"dose": ["1.200", "3"], "price": ["2,5", "3,75"]},
        {"dose": ["1.200", "3"], "price": ["1.200.000", "3"]},
        {"dose": ["few", 3]},
        {"dose": [1e300, 3]},
        {"dose": [10**400, 3]},
        {"dose": [True, False]},
        {"price": ["1.200", "3"]},
        {"share": [5, 6]},
        {"ward": [" NEW_YORK ", 7]},
        {"ward": [7.0, np.nan]},
        {"ward": ["south", "south"]},
        {"ward": [["a list"], "North"]},
        {"smokes": [True, "Y"]},
        {"smokes": [pd.NA, ""]},
    ],
    ids=lambda changes: str(changes)[:40],
)
def test_a_short_table_is_read_as_a_long_one(changes, monkeypatch):
    frame = pd.DataFrame(USUAL | changes, dtype=object)
    short = outcome(frame)
    monkeypatch.setattr(encoding, "MOST_CELLS", 0)
    assert short == outcome(frame)


@pytest.mark.parametrize("dose", [1.5, "1.5", None])
def test_ordinary_cells_need_none_of_the_general_readers(dose, monkeypatch):
    layout = LAYOUT.model_copy(update={"columns": (LAYOUT.columns[0], LAYOUT.columns[3])})
    for name in ("read.flatten", "read_numbers", "decimal_mark_of", "read.distinct_text"):
        monkeypatch.delattr(f"{encoding.__name__}.{name}")
    row = encode(pd.DataFrame({"dose": [dose], "ward": ["North"]}), layout, "target")
    assert row.tolist() == [[2 if dose is None else 1.5, dose is None, 0, 0, 0, 1]]
