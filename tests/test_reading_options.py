"""Windows and encodings, from the flag to the items."""

import inspect

import numpy as np
import pandas as pd
import pytest

import acclimate
from acclimate.cli import options
from acclimate.data.reading_options import Reading, ReadingOptions
from acclimate.modalities.reading import read

RECORDING = pd.DataFrame(
    {"t": np.arange(14) / 10, "x": np.arange(14.0), "label": [*"aaaaaabbbbbbbb"]}
)


def windows(content, labelled=True, **given):
    items = read(content, labelled=labelled, reading=Reading.of_options(**{"window": 4} | given))
    labels = items.labels if labelled else [None] * len(items)
    rows = zip(items.ids, items.content, labels, strict=True)
    return [(name, series[0].tolist(), label) for name, series, label in rows]


def test_every_reading_option_is_a_flag_and_a_keyword():
    assert list(options.READING) == list(ReadingOptions.__annotations__)
    for function in (acclimate.adapt, acclimate.check, acclimate.transfer, acclimate.compare):
        assert set(options.READING) <= set(inspect.signature(function).parameters)
    with pytest.raises(TypeError, match="'windw'"):
        acclimate.check(RECORDING, RECORDING, windw=4)


@pytest.mark.parametrize("given", [{"time_column": "t"}, {"drop": "t"}])
def test_a_window_takes_the_label_of_most_of_its_steps(capsys, given):
    assert windows(RECORDING, **given) == [("0:0", [0, 1, 2, 3], "a"), ("0:8", [8, 9, 10, 11], "b")]
    assert "Leaving out 1 of the windows" in capsys.readouterr().err
    assert [name for name, *_ in windows(RECORDING, False, **given)] == ["0:0", "0:4", "0:8"]
    assert [label for *_, label in windows(RECORDING, step=3, **given)] == [*"aabb"]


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


def test_files_of_text_take_the_encoding_too(tmp_path):
    from acclimate.modalities.text.texts import texts_of

    (tmp_path / "a.txt").write_text("świetny", "iso8859_2")
    items = read(tmp_path, labelled=False, reading=Reading(encoding="iso8859_2"))
    assert texts_of(items, ())[0] == ["świetny"]
