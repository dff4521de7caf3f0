import numpy as np
import pandas as pd
import pytest

from acclimate import AcclimateError
from acclimate.modalities.reading import read_dataset
from acclimate.modalities.tables.cells import Column, TableFormat
from acclimate.modalities.tables.encoding import encode
from acclimate.modalities.tables.learning import learn_format
from acclimate.modalities.tables.modality import source_format

JAN_25 = 19747  # 2024-01-25, in days since 1970
WEIGHTS = [f"{50 + n / 2}" for n in range(40)]


def learned(cells, **others):
    return learn_format(pd.DataFrame({"a": cells, **others}), "source")


def encoded(source, target=None, **others):
    frame = pd.DataFrame({"a": source if target is None else target, **others})
    return encode(frame, learned(source, **others), "target")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200", "$950", "-$3.50", "($1,000,000)", "$ (5)"], [1200, 950, -3.5, -1e6, -5]),
        (["1.200,50 €", "3,5 €", "1.200 €"], [1200.5, 3.5, 1200]),
        (["1\u202f234,5", "1\xa0000", "0,377"], [1234.5, 1000, 0.377]),
        (["1’234.5", "1,23,456", "USD 7"], [1234.5, 123456, 7]),
        (["12%", "7.5 %", "100%"], [12, 7.5, 100]),
        (["61.3 kg", "70KG", "58"], [61.3, 70, 58]),
        (["1 year", "2 years"], [1, 2]),
        (["2 participants", "3 participants"], [2, 3]),
        (["20 °C", "−3.5°C"], [20, -3.5]),
        (["50 m²", "75 m2"], [50, 75]),
        (["3.25-", "(2)", "1,5E-2", "+4", "１２"], [-3.25, -2, 0.015, 4, 12]),
        (["TRUE", "false"], [1, 0]),
        (pd.to_timedelta(["1min", "2h"]), [60, 7200]),
        (["1", "Unknown", "#DIV/0!", "3"], [1, 2, 2, 3]),
        ([*WEIGHTS, "<0.5", "90+"], [*map(float, WEIGHTS), 0.5, 90]),
    ],
)
def test_numbers_as_people_write_them(cells, values):
    assert encoded(cells)[:, 0].tolist() == pytest.approx(values)


@pytest.mark.slow
def test_other_columns_tell_what_a_separator_means(capsys):
    assert encoded(["1.200", "950"], b=["0,5", "1,25"])[:, 0].tolist() == [1200, 950]
    assert encoded(["1,250", "950"], b=["0,5", "1,25"])[:, 0].tolist() == [1.25, 950]
    assert encoded(["1,250", "950"], b=["0.5", "1.25"])[:, 0].tolist() == [1250, 950]
    assert encoded(["1,5", "2,25"], ["1,250"]).tolist() == [[1.25]]
    assert not capsys.readouterr().err
    assert encoded(["1,250", "950"])[:, 0].tolist() == [1250, 950]
    assert "ambiguous: data row 1 is '1,250'" in capsys.readouterr().err


def test_words_among_measurements_are_named_gaps(capsys):
    rows = encoded(["not weighed"] * 60 + WEIGHTS)
    assert rows[[0, 60]].tolist() == [[59.75, 1], [50, 0]]
    assert "'a' of target holds numbers, but data row 1 is 'not weighed'" in capsys.readouterr().err


def test_units_must_agree(capsys):
    assert encoded(["$5", "$7"], [6.0]).tolist() == [[6]] and not capsys.readouterr().err
    assert encoded([0.1, 0.3], ["20%"]).tolist() == [[20]] and "'%'" in capsys.readouterr().err
    with pytest.raises(AcclimateError, match="different units: 'kg', 'lb'"):
        encoded(["5 kg", "7 kg"], ["12 lb"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        [*map(str, range(400, 430)), "250.02", "v56"],
        ["0", "1", "2", "3+"],
        ["<=50k", ">50k"],
        ["1", "2", "2b"],
        ["1st", "2nd", "3rd"],
        ["0-10", "10-20"],
        ["500 g", "2 kg"],
        ["2 undergraduates", "3 undergraduates"],
    ],
)
def test_codes_and_bands_are_categories(values):
    assert learned(values * 3).columns[0].categories == tuple(sorted(values))


def test_a_categorical_of_integers_is_found_again_in_plain_numbers():
    assert encoded(pd.Categorical([3, 1, 2]), [2.0, 3.0]).tolist() == [[0, 1, 0], [0, 0, 1]]
    stated = learn_format(pd.DataFrame({"a": ["007", "010"]}), "source", categorical=["a"])
    assert encode(pd.DataFrame({"a": [10]}), stated, "target").tolist() == [[0, 1]]


def test_many_categories_are_kept_if_there_are_rows_to_learn_them(capsys):
    shops = [f"shop {n}" for n in range(200)]
    assert learned(shops * 5).shape == (200,) and not capsys.readouterr().err
    assert learned(shops * 2).shape == (100,) and "rarest" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (["no", "yes"], ["N", "Y"]),
        (["no", "yes"], [False, True]),
        (["n", "y"], [0, 1]),
        (["new york", "são paulo"], ["New_York", "Sao-Paulo"]),
        (["?", "a"], [None, "A."]),
    ],
)
def test_categories_match_in_other_spellings(source, target, capsys):
    assert encoded(source, target).tolist() == [[1, 0], [0, 1]] and not capsys.readouterr().err


def test_spellings_within_the_source_are_one_category():
    cells = ["dark red", "Dark_Red", "dark red.", "dark red", "blue"]
    assert learned(cells).columns[0].categories == ("blue", "dark red")
    assert encoded(cells)[:, 1].tolist() == [1, 1, 1, 1, 0]


def test_answers_match_ones_and_zeros_but_signs_stay_apart():
    assert encoded([True, False], ["no", "Yes"]).tolist() == [[0], [1]]
    assert encoded(["a+", "b"], ["a-", "b-"]).tolist() == [[0, 0], [0, 0]]


def test_a_model_saved_earlier_matches_exactly_and_keeps_its_identity():
    saved = TableFormat.model_validate({"columns": [{"name": "a", "categories": ["no", "yes"]}]})
    assert encode(pd.DataFrame({"a": ["Y", " YES"]}), saved, "t").tolist() == [[0, 0], [0, 1]]
    assert repr(TableFormat(columns=(Column(name="a"),))) == (
        "TableFormat(kind='table', columns=(Column(name='a', categories=None, median=0, "
        "flags_missing=False),), ignored=())"
    )


@pytest.mark.parametrize(
    ("source", "target", "warning"),
    [
        (["male", "female"] * 2, ["m", "f"], "'a' of target has values that the source lacks"),
        ([1.5, 2.5], [np.nan], "empty throughout target: 'a'"),
        (["x", "y", ""], [None] * 10, "empty throughout target: 'a'"),
        (["01/02/2024", "03/02/2024"], None, "could start with the day or the month"),
    ],
)
def test_doubtful_columns_are_named(source, target, warning, capsys):
    encoded(source, target)
    assert warning in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-25", "2024-02-03"],
        ["2024/1/25", "2024-02-03 00:00"],
        ["25.01.2024", "03.02.2024"],
        ["25/01/24", "03/02/24"],
        ["1/25/2024 12:00 AM", "2/3/2024 12:00 AM"],
        ["25 Jan 2024", "February 3, 2024"],
        ["25-Jan-24", "03-Feb-24"],
        ["2024-01-25T00:00:00+01:00", "2024-02-03T00:00:00Z"],
        pd.to_datetime(["2024-01-25", "2024-02-03"]).tz_localize("Asia/Tokyo"),
        pd.to_datetime(["2024-01-25", "2024-02-03"]).date,
    ],
)
def test_dates_in_any_spelling(cells):
    rows = encoded(cells)
    assert rows[:, 0].tolist() == [JAN_25, JAN_25 + 9]
    assert np.array_equal(rows, encoded(["2024-01-25", "2024-02-03"], cells))


def test_later_dates_keep_their_weekday_and_do_not_extrapolate():
    source = ["25/01/2024", "03/02/2024", ""]
    assert learned(source).columns[0].dates.cycles == ("week",)
    thursday, gap = encoded(source, ["07/03/2024", "?"]).tolist()
    assert thursday == [JAN_25 + 9, 0, 0, 1] and gap == [JAN_25 + 4.5, 1, 0, 0]
    with pytest.raises(
        AcclimateError, match="holds dates in the source, but data row 1 is '45316'"
    ):
        encoded(source, ["45316"])


def test_lists_become_features_and_other_containers_are_left_out(capsys):
    others = {"blob": [b"\xff"] * 3, "tags": [["x"], [], ["y", "z"]], "meta": [{"k": 1}] * 3}
    rows = encoded([[1, 2], None, np.array([3, 6])], **others)
    assert rows.tolist() == [[1, 0, 2, 0], [2, 1, 4, 1], [3, 0, 6, 0]]
    assert "'blob', 'tags', 'meta'" in capsys.readouterr().err
    with pytest.raises(AcclimateError, match="lists in 'a' of target are longer"):
        encoded([[1, 2]], [[1, 2, 3]])


def test_saved_indexes_and_empty_columns_are_not_needed_again():
    layout = learned([1.5, 2.5], **{"Unnamed: 0": [0, 0], "": [4, 4], "blank": ["", "NA"]})
    assert encode(pd.DataFrame({"a": [2]}), layout, "target").tolist() == [[2]]


def test_names_that_differ_only_in_case_stay_apart():
    layout = learned([1.5, 2.5], A=[7.5, 8.5])
    assert encode(pd.DataFrame({"A": [1], "a": [2]}), layout, "target").tolist() == [[2, 1]]
    with pytest.raises(AcclimateError, match="missing from target: 'A'"):
        encode(pd.DataFrame({"a": [2]}), layout, "target")


def test_the_format_lists_where_features_lie():
    layout = learned([1.5, None], b=["x", "y"], c=[0.5, 1.5])
    assert vars(layout.native_columns) == {"categories": [(2, 4)], "gaps": [(0, 1)]}


DAYS = pd.date_range("2020-01-01", periods=1600)


@pytest.mark.parametrize(
    ("labels", "target_days", "expected"),
    [
        (np.random.default_rng(0).integers(3, size=800), DAYS[800:], (False, ())),
        (np.random.default_rng(0).integers(3, size=800), DAYS[:800], (False, ())),
        (DAYS[:800].day_of_week > 4, DAYS[800:], (False, ("week",))),
        (DAYS[:800].month.isin([6, 7, 8]), DAYS[800:], (False, ("year",))),
        (np.arange(800) > 365, DAYS[:800], (True, ())),
        (np.arange(800) > 365, DAYS[800:], (False, ())),
    ],
)
def test_dates_give_only_what_tells_about_the_target(labels, target_days, expected):
    source, target = (pd.DataFrame({"x": 1.5, "day": days}) for days in (DAYS[:800], target_days))
    layout = source_format(read_dataset((source, np.asarray(labels)), target))
    kept = layout.columns[1].dates
    assert (kept.first < kept.last, kept.cycles) == expected
    assert encode(target, layout, "target").shape == (800, *layout.shape)


def test_numbered_files_are_no_measurements():
    frame = pd.DataFrame({"clip": [f"{7 * n}.wav" for n in range(20)], "x": 1.5})
    assert learn_format(frame, "source").ignored == ("clip",)
