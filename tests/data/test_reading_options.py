"""Windows and encodings, from the flag to the items."""

import inspect

import numpy as np
import pandas as pd
import pytest

import acclimate
from acclimate.cli import options
from acclimate.data.options import Reading, ReadingOptions
from acclimate.modalities.reading import read, read_dataset
from acclimate.modalities.text.reader import texts_of
from acclimate.store.run import Run

RECORDING = pd.DataFrame(
    {"t": np.arange(14) / 10, "x": np.arange(14.0), "label": [*"aaaaaabbbbbbbb"]}
)


def windows(content, labelled=True, **given):
    items = read(content, labelled=labelled, reading=Reading.of_options(**{"window": 4} | given))
    labels = items.labels if labelled else [None] * len(items)
    rows = zip(items.ids, items.content, labels, strict=True)
    return [(name, series[0].tolist(), label) for name, series, label in rows]


def test_every_reading_option_is_a_flag_and_a_keyword():
    assert list(options.ReadingFlags.__annotations__) == list(ReadingOptions.__annotations__)
    for function in (acclimate.adapt, acclimate.check, acclimate.transfer, acclimate.compare):
        assert set(options.ReadingFlags.__annotations__) <= set(
            inspect.signature(function).parameters
        )
    with pytest.raises(TypeError, match="'windw'"):
        acclimate.check(RECORDING, RECORDING, windw=4)


@pytest.mark.parametrize("given", [{"time_column": "t"}, {"drop": "t"}])
def test_a_window_takes_the_label_of_most_of_its_steps(capsys, given):
    assert windows(RECORDING, **given) == [("0:0", [0, 1, 2, 3], "a"), ("0:8", [8, 9, 10, 11], "b")]
    assert "Leaving out 1 of the windows" in capsys.readouterr().err
    assert [name for name, *_ in windows(RECORDING, False, **given)] == ["0:0", "0:4", "0:8"]
    assert [label for *_, label in windows(RECORDING, step=3, **given)] == [*"aabb"]


def test_a_number_is_averaged_over_the_window():
    table = RECORDING.assign(label=RECORDING["x"] / 2)
    found = windows(table, time_column="t", task="regression")
    assert [label for *_, label in found] == ["0.75", "2.75", "4.75"]


def test_windows_span_neither_recordings_nor_pauses():
    times = [0, 1, 2, 3, 4, 20, 21, 23, 24, 0, 1]
    labels = ["a", *[None] * 8, "b", "b"]
    table = pd.DataFrame({"key": [*"uuuuuuuuuvv"], "t": times, "x": times, "label": labels})
    found = windows(table.sample(frac=1, random_state=0), id_column="key", time_column="t")
    expected = [
        ("u:0", [0, 1, 2, 3], "a"),
        ("u:20", [20, 21, np.nan, 23], "a"),
        ("v:0", [0, 1], "b"),
    ]
    np.testing.assert_equal(sorted(found), expected)


def test_a_recordings_windows_are_one_group(capsys):
    steps = np.arange(6 * 80)
    table = pd.DataFrame({"take": steps // 80, "x": steps / 2, "label": steps // 40 % 2})

    def groups(frame, **given):
        dataset = read_dataset(frame, None, reading=Reading.of_options(**{"window": 4} | given))
        return dataset.sources[0].groups.tolist()

    assert groups(table, id_column="take") == [*np.repeat([*"012345"], 20)]
    people = table.assign(person=np.repeat([*"uvw"], 160))
    assert groups(people, id_column="take", group_column="person") == [*np.repeat([*"uvw"], 40)]
    assert groups(people, drop="take", group_column="person") == [*np.repeat([*"uvw"], 40)]
    whole = {"window": None, "id_column": "take", "time_column": "t", "group_column": "person"}
    assert groups(people.assign(t=steps, label=steps // 80 % 2), **whole) == [*"uuvvww"]
    with pytest.raises(acclimate.AcclimateError, match="is in the groups 'u', 'v'"):
        groups(people.assign(take=0), id_column="take", group_column="person")
    assert "too few recordings" not in capsys.readouterr().err

    spans = groups(table.assign(label=steps // 240), drop="take")
    assert spans == 2 * [f"span {1 + n // 12}" for n in range(60)]
    assert "too few recordings" in capsys.readouterr().err


def test_ids_and_times_make_series_only_if_the_ids_repeat(capsys):
    steps = np.arange(40)
    table = pd.DataFrame({"key": steps // 4, "t": steps, "x": steps / 2, "label": steps // 4 % 2})
    reading = Reading(id_column="key", time_column="t")
    assert read_dataset(table, table, reading=reading).kind == "series"
    said = capsys.readouterr().err
    assert "as 10 time series" in said and "--group-column key" in said

    orders = table.assign(key=[f"order {n}" for n in steps])
    dataset = read_dataset(orders, orders, reading=reading)
    assert (dataset.kind, dataset.grouping.column) == ("table", "t")
    assert dataset.target.ids[1] == "order 1" and list(dataset.target.content) == ["x"]
    assert "each row of the DataFrame as one item" in capsys.readouterr().err
    assert read_dataset(orders.drop(columns="key"), orders, reading=reading).kind == "table"
    # Later inputs are read alike, whatever their own ids do.
    stored = Reading(**dataset.reading.stated())
    assert len(read(table, labelled=False, reading=stored, like="table")) == 40


def test_arrays_are_cut_too():
    padded = np.array([[0, 1, 2, 3, 4, 5, 6, 7], [9, 8, 7, 6, 5, np.nan, np.nan, np.nan]])
    expected = [("0:0", [0, 1, 2, 3], "a"), ("0:4", [4, 5, 6, 7], "a"), ("1:0", [9, 8, 7, 6], "b")]
    for content in (padded, padded[:, None], [padded[0], padded[1, :5]]):
        assert windows((content, ["a", "b"])) == expected


@pytest.mark.parametrize(
    ("content", "given", "cause"),
    [
        (RECORDING, {"window": 0}, "--window takes"),
        (RECORDING, {"window": 2.5}, "--window takes"),
        (RECORDING, {"window": 10**6}, "over the limit"),
        (RECORDING, {"step": 0}, "--step takes"),
        (RECORDING, {"window": None, "step": 2}, "needs --window"),
        (RECORDING.assign(label=[*"ab"] * 7), {}, "Shorten --window"),
        ((["one text", "another"], ["a", "b"]), {}, "--window is for time series"),
        (RECORDING, {"encoding": "klingon"}, "--encoding takes"),
        (RECORDING, {"encoding": "zlib"}, "--encoding takes"),
    ],
)
def test_mistakes_are_explained(content, given, cause):
    with pytest.raises(acclimate.AcclimateError, match=cause):
        windows(content, **given)


@pytest.mark.slow
def test_a_run_cuts_and_decodes_later_inputs_alike(cli, tmp_path):
    labels = np.tile(np.repeat(["świetny", "słaby"], 160), 6)
    steps = np.arange(len(labels))
    signal = np.sin(np.where(labels == "słaby", 0.3, 1.3) * steps)
    table = pd.DataFrame({"take": steps // 320, "x": signal.round(3), "label": labels})
    table.to_csv(path := tmp_path / "a.csv", index=False, encoding="iso8859_2")
    flags = ["--id-column", "take", "--window", "32", "--encoding", "iso8859_2"]
    cli("adapt", path, path, "--out", tmp_path / "run", *flags, ok=True)
    model = acclimate.load(tmp_path / "run")
    predicted = model.predict(path)
    assert predicted["id"][[1, 10]].tolist() == ["0:32", "1:0"]
    assert predicted["label"].tolist() == labels[::32].tolist()
    assert model.evaluate(path)["accuracy"] == 1
    assert Reading.of_run(Run(model.folder).record()).names_classes


def test_files_of_text_take_the_encoding_too(tmp_path):
    (tmp_path / "a.txt").write_text("świetny", "iso8859_2")
    items = read(tmp_path, labelled=False, reading=Reading(encoding="iso8859_2"))
    assert texts_of(items, ())[0] == ["świetny"]
