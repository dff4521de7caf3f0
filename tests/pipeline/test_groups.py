import numpy as np
import pandas as pd
import pytest

from acclimate.data.options import Reading
from acclimate.data.splitters import NO_GROUP, ByGroup, ByTime
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import read_dataset

GROUPS = np.repeat(np.arange(12), 20)
LABELS = np.tile([0, 1], 120)
TABLE = pd.DataFrame(
    {"x": np.arange(240.0) % 7, "site": [f"s{group}" for group in GROUPS], "label": LABELS}
)
BY_SITE = Reading(group_column="site")


@pytest.mark.parametrize("splitter", [ByGroup(), ByTime()])
def test_no_group_is_on_both_sides_of_a_split(splitter):
    groups = np.append(GROUPS[:-4], [NO_GROUP] * 4)
    validation = np.flatnonzero(splitter.validation(LABELS, groups, 0.1, 0))
    for held in [*splitter.split(LABELS, groups, 0), validation]:
        rest = splitter.rest(groups, held)
        assert len(held) and NO_GROUP in groups[rest]
        assert not set(groups[held]) & set(groups[rest])
    assert not splitter.validation(LABELS, groups, 0, 0).any()


def test_a_model_is_tested_only_on_what_came_later():
    folds = ByTime().split(LABELS, GROUPS, 0)
    assert [sorted(set(GROUPS[held])) for held in folds] == [[10, 11], [8, 9], [6, 7]]
    assert all(GROUPS[ByTime().rest(GROUPS, held)].max() < GROUPS[held].min() for held in folds)


def test_a_group_with_a_class_of_its_own_is_always_learnt_from():
    labels = np.where(GROUPS == 3, 2, LABELS)
    held = np.concatenate(ByGroup().split(labels, GROUPS, 0))
    assert set(GROUPS[held]) == set(GROUPS) - {3}


def test_the_group_column_is_no_feature_and_the_target_may_lack_it():
    dataset = read_dataset(TABLE, TABLE[["x"]], reading=BY_SITE)
    assert list(dataset.sources[0].content) == ["x"] and dataset.target.groups is None
    assert dataset.grouping.names == tuple(f"s{group}" for group in range(12))


def test_several_sources_are_groups():
    rows = TABLE.drop(columns="site")
    assert read_dataset([rows[:120], rows[120:]], None).grouping.names == ("source 1", "source 2")
    assert read_dataset([rows[:230], rows[230:]], None).grouping is None


def test_a_time_column_orders_periods():
    table = TABLE.assign(site=pd.date_range("2024-01-10", periods=12)[GROUPS]).iloc[::-1]
    for cells in (table["site"], table["site"].dt.strftime("%d/%m/%Y")):
        dataset = read_dataset(table.assign(site=cells), None, reading=Reading(time_column="site"))
        assert list(dataset.sources[0].content) == ["x"]
        assert list(dataset.grouping.numbers(dataset.sources[0])) == list(GROUPS[::-1] // 2)


@pytest.mark.parametrize(
    ("table", "reading", "groups", "message"),
    [
        (TABLE.assign(site="one"), BY_SITE, None, "only one group, 'one', in column 'site'"),
        (TABLE.assign(site=LABELS), BY_SITE, None, "has a class of its own"),
        (TABLE, Reading(group_column="sight"), None, "Did you mean 'site'"),
        (TABLE, Reading(time_column="site"), None, "must hold numbers, dates or times"),
        (TABLE.assign(site=3), Reading(time_column="site"), None, "only one time"),
        (TABLE, Reading(), GROUPS[:5], "240 items in the DataFrame, but 5 groups"),
        (TABLE, Reading(), "site", "group_column="),
        (TABLE, BY_SITE, GROUPS, "not both"),
    ],
)
def test_bad_groups_get_a_message(table, reading, groups, message):
    with pytest.raises(AcclimateError, match=message):
        read_dataset(table, None, reading=reading, groups=groups)
