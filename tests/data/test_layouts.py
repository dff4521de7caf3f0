"""Labels, files and series, laid out as other programs lay them out."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from acclimate import AcclimateError, AdaptiveClassifier
from acclimate.data.label_files import read_label_file
from acclimate.data.labels import in_row_order
from acclimate.data.options import Reading
from acclimate.data.tables import read_predictions, write_csv
from acclimate.modalities.reading import read, read_dataset
from acclimate.modalities.sound.reader import decode

LABELS = ["a", "b", "c", "d"]
ROWS = pd.DataFrame({"key": [7, 5, 9, 6], "x": [0.1, 0.2, 0.3, 0.4]})
STEPS = pd.DataFrame({"key": np.repeat([7, 5, 9, 6], 3), "t": [0, 1, 2] * 4, "x": np.arange(12.0)})
BY_KEY = pd.Series(LABELS, [7, 5, 9, 6]).sort_index()
BY_ROW = pd.Series(LABELS)
KEYED, LONG = Reading(id_column="key"), Reading(id_column="key", time_column="t")
RATE = 44100


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("content", "labels", "reading"),
    [
        (ROWS, BY_ROW[::-1], Reading()),
        (ROWS, BY_ROW[::-1].to_frame(), Reading()),
        (ROWS.set_index("key"), BY_KEY, Reading()),
        (ROWS.set_index("key"), pd.concat([BY_KEY, pd.Series({1: "e"})]), Reading()),
        (ROWS.set_axis([2, 0, 3, 1]), pd.Series(["b", "d", "a", "c"]), Reading()),
        (ROWS, BY_KEY, KEYED),
        (ROWS, BY_KEY.to_dict(), KEYED),
        (ROWS.astype({"key": str}), BY_KEY, KEYED),
        (ROWS, BY_KEY.rename_axis("key").reset_index(), KEYED),
        (ROWS, BY_KEY.rename_axis("key"), Reading()),
        (ROWS.assign(key=[2, 0, 3, 1]), pd.Series(LABELS, [2, 0, 3, 1]), KEYED),
        (pd.Series(["one", "two", "three", "four"], [7, 5, 9, 6]), BY_KEY, Reading()),
        (STEPS, BY_KEY, LONG),
        (STEPS, BY_KEY.to_dict(), LONG),
        (STEPS.set_index(["key", "t"]), BY_KEY, LONG),
        (STEPS.set_index("t"), BY_KEY.map(lambda label: [label]), LONG),
        (STEPS, pd.Series(np.repeat(LABELS, 3))[::-1], LONG),
        (STEPS.assign(key=np.repeat([2, 0, 3, 1], 3)), pd.Series(["b", "d", "a", "c"]), LONG),
        # With no index of their own, labels go by position.
        (ROWS.set_index("key"), BY_ROW, Reading()),
        (ROWS.set_axis([0, 1, 0, 1]), BY_ROW, Reading()),
        (ROWS.assign(key=[2, 0, 3, 1]), BY_ROW, KEYED),
        (ROWS, BY_ROW.set_axis([1, 30, 2, 50]), Reading()),
        (STEPS, BY_ROW, LONG),
        (STEPS, pd.Series(np.repeat(LABELS, 3)), LONG),
    ],
)
def test_each_label_goes_to_its_own_item(content, labels, reading):
    assert read((content, labels), labelled=True, reading=reading).labels.tolist() == LABELS


def test_an_index_that_fits_badly_or_in_two_ways_is_refused():
    with pytest.raises(AcclimateError, match="could hold the ids"):
        read((ROWS.assign(key=[2, 0, 3, 1]), BY_ROW[::-1]), labelled=True, reading=KEYED)
    with pytest.raises(AcclimateError, match="There are 3 items"):
        read((ROWS[:3], BY_ROW), labelled=True)
    with pytest.raises(AcclimateError, match=r"index of the labels .* lacks '9'"):
        read((ROWS.set_index("key"), BY_KEY.rename({9: 8})), labelled=True)


def test_the_users_predictions_go_by_their_index_too():
    dataset = read_dataset((ROWS, LABELS), ROWS.set_index("key"), user_predictions=BY_KEY)
    assert dataset.user_predictions.labels.tolist() == [0, 1, 2, 3]


def test_a_column_of_probabilities_may_spell_its_accents_apart():
    given = pd.DataFrame({"id": range(4), "label": "tea", "p_cafe\u0301": 0.25})
    dataset = read_dataset((ROWS, ["café", "tea"] * 2), ROWS, user_predictions=given)
    assert dataset.user_predictions.probabilities.tolist() == [[0.25, 0.75]] * 4


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0, 1, np.inf, 1], "label inf"),
        (["a", "b", -np.inf, "a"], "label -inf"),
        (["0", "1.5", "Infinity", "0"], "label Infinity"),
        (["0", "1", "nan", "0"], "label nan"),
        (["a", "b", "x" * 5_000_000, "a"], "5,000,000 characters"),
    ],
    ids=range(5),
)
@pytest.mark.parametrize(("content", "reading"), [(ROWS, Reading()), (STEPS, LONG)])
def test_labels_that_are_no_class_are_refused(content, reading, labels, cause):
    frame = content.assign(label=np.repeat(np.array(labels, object), len(content) // 4))
    with pytest.raises(AcclimateError, match=cause) as error:
        read(frame, labelled=True, reading=reading)
    assert len(str(error.value)) < 200


def test_inf_among_words_is_a_class(capsys):
    labels = ["inf", "sup", "inf", "mid"]
    assert read_dataset((ROWS, labels), None).sources[0].labels.tolist() == labels
    assert "class named 'inf'" in capsys.readouterr().err


@pytest.mark.parametrize("odd", ["bad.", "\uff42ad"])
def test_a_class_typed_a_little_otherwise_is_named(capsys, odd):
    read_dataset((ROWS, ["bad", "good", odd, "good"]), None)
    assert f"'bad', '{odd}'" in capsys.readouterr().err


def test_a_sheet_takes_labels_in_lists_of_one():
    sheet = read_label_file(pd.DataFrame({"id": [1, 2, 3], "label": [["a"], [], np.array(["b"])]}))
    assert sheet.labels(["a", "b"]) == {"1": "a", "3": "b"}


CUT = pd.Index(["a\ud83d", "b", "c", "d"], dtype=object, name="key")


@pytest.mark.parametrize(
    "content",
    [
        {"key": list(CUT), "x": list(CUT)},
        {"key": np.array(list(CUT)), "x": np.array(list(CUT))},
        [{"key": text, "x": text} for text in CUT],
        pd.DataFrame({"x": pd.Series(CUT, CUT, "string[python]")}),
    ],
)
def test_half_of_a_character_is_replaced(content):
    items = read((content, list(CUT)), labelled=True, reading=KEYED)
    assert items.ids[0] == items.labels[0] == items.content["x"].iloc[0] == "a\ufffd"


def test_ids_keep_their_own_apostrophes():
    ids = ["=4", "'=4", "''=4", "'4"]
    write_csv(Path("a.csv"), frame := pd.DataFrame({"id": ids, "label": "a"}))
    assert read_predictions(Path("a.csv"))["id"].tolist() == ids
    for given in (Path("a.csv"), frame):
        assert read_label_file(given).rows["id"].tolist() == ids


@pytest.mark.parametrize(
    "content",
    [
        pd.DataFrame(
            [{"x": pd.Series([n, 2.0]), "y": pd.Series([4, 3], [1, 0])} for n in range(4)]
        ),
        [pd.DataFrame({"x": [n, 2.0], "y": [3, 4]}) for n in range(4)],
        pd.DataFrame({"x": [[0], [1, 2], [2, 2], [3, 2]], "y": [[3, 4]] * 4}),
    ],
)
def test_series_in_cells(content):
    items = read((content, LABELS), labelled=True)
    assert (items.kind, items.channels) == ("series", ("x", "y"))
    assert items.content[3].tolist() == [[3, 2], [3, 4]]


@pytest.mark.slow
def test_the_estimator_takes_series_in_cells_and_labels_by_index():
    steps, names = np.arange(40), np.resize(["fast", "slow"], 24)
    waves = [np.sin((1.3 if name == "fast" else 0.3) * steps + n) for n, name in enumerate(names)]
    X = pd.DataFrame([{"x": pd.Series(wave)} for wave in waves], range(100, 124))
    y = pd.Series([[name] for name in names], X.index)[::-1]
    estimator = AdaptiveClassifier().fit(X, y)
    assert estimator.predict(X).tolist() == names.tolist()
    assert estimator.score(X, y) == 1


def test_an_estimators_labels_go_by_position_if_one_side_has_lost_its_index(capsys):
    assert in_row_order(BY_ROW[::-1], ROWS).tolist() == LABELS[::-1]
    assert "paired by position" in capsys.readouterr().err


def test_a_saved_index_holds_ids_and_times():
    STEPS.set_index(["key", "t"]).to_parquet("a.parquet")
    items = read("a.parquet", labelled=False, reading=LONG)
    assert (items.ids[1], items.content[1].tolist()) == ("5", [[3, 4, 5]])


def encoded(form, seconds=0.1, **options):
    """Noise and then a tone, so that a variable bit rate falls."""
    samples = 0.3 * np.sin(np.arange(int(RATE * seconds)) * 0.05)
    samples[: len(samples) // 10] = np.random.default_rng(0).uniform(-0.5, 0.5, len(samples) // 10)
    soundfile.write(buffer := io.BytesIO(), samples, RATE, format=form, **options)
    return buffer.getvalue()


def write_files(files):
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.suffix == ".png":
            Image.new("L", (4, 4)).save(file)
        else:
            file.write_bytes(encoded("WAV"))


@pytest.mark.parametrize(("suffix", "kind"), [("wav", "sound"), ("png", "images")])
@pytest.mark.parametrize(
    ("table", "column", "cell", "place"),
    [
        ("a.csv", "filename", "{n}.{suffix}", "audio/{n}.{suffix}"),
        ("a.csv", "path", "{n}.{suffix}", "clips/{n}.{suffix}"),
        ("a.csv", "take", "{n}.{suffix}", "raw/fold{n}/{n}.{suffix}"),
        ("a.csv", "fname", "{n}", "dev/{n}.{suffix}"),
        ("a.csv", "path", "x/{n}", "dev/x/{n}.{suffix}"),
        ("meta/a.csv", "filename", "{n}.{suffix}", "audio/{n}.{suffix}"),
    ],
)
def test_listed_files_are_found_in_any_folder(table, column, cell, place, suffix, kind):
    cells, places = ([text.format(n=n, suffix=suffix) for n in range(4)] for text in (cell, place))
    write_files(places)
    Path("meta").mkdir()
    pd.DataFrame({column: cells, "fold": range(4), "label": LABELS}).to_csv(table, index=False)
    items = read(table, labelled=True)
    assert (items.kind, items.ids.tolist()) == (kind, cells)
    assert [path.resolve() for path in items.content] == [Path(p).resolve() for p in places]


def test_one_name_in_two_folders_is_settled_by_the_tables_name_or_refused():
    write_files(f"{split}_audio/{n}.wav" for split in ("train", "test") for n in range(4))
    for name in ("test.csv", "other.csv"):
        pd.DataFrame({"id": range(4), "label": LABELS}).to_csv(name, index=False)
    for reading in (Reading(), Reading(id_column="id")):
        assert read("test.csv", labelled=True, reading=reading).content[0] == Path(
            "test_audio/0.wav"
        )
    with pytest.raises(AcclimateError, match=r"could be any of 'test_audio/0\.wav', 'train_audio"):
        read("other.csv", labelled=True)


def test_listed_clips_are_never_passed_over_in_silence(capsys):
    table = pd.DataFrame({"clip": [f"{n}.wav" for n in range(4)], "fold": 1, "label": LABELS})
    assert read(table, labelled=True).kind == "sound"  # Which then names them as missing.
    write_files(table["clip"])
    assert read(table.assign(**{f"x{n}": 1 for n in range(6)}), labelled=True).kind == "sound"
    assert read(table.assign(**{f"x{n}": 1 for n in range(13)}), labelled=True).kind == "table"
    assert "lists files such as '0.wav'" in capsys.readouterr().err


def test_clips_in_cells_and_lists():
    content = encoded("WAV")
    samples, _ = soundfile.read(io.BytesIO(content))
    expected = decode(content, 8000, 8000).samples
    for cell in (
        content,
        {"bytes": content, "path": None},
        {"array": samples, "sampling_rate": RATE},
    ):
        pd.DataFrame({"audio": [cell] * 4, "label": LABELS}).to_parquet("a.parquet")
        for given in ("a.parquet", ([cell] * 4, LABELS)):
            items = read(given, labelled=True)
            assert items.kind == "sound"
            np.testing.assert_array_equal(decode(items.content[3], 8000, 8000).samples, expected)
