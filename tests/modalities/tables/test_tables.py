import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import blob_tables, blobs

import acclimate
from acclimate import AcclimateError
from acclimate.data.tables import as_text_cell, from_text_cell
from acclimate.modalities.reading import read
from acclimate.modalities.tables.encoding import encode
from acclimate.modalities.tables.learning import learn_format

pytestmark = pytest.mark.slow

CLEAN = "size,colour,label\n1.5,red,007\n2.5,blue,NA\n,red,007\n"
ENCODED = [[1.5, 0, 0, 1], [2.5, 0, 1, 0], [2.0, 1, 0, 1]]


def encoded(tmp_path, content, name="a.csv"):
    (tmp_path / "clean.csv").write_text(CLEAN)
    layout = learn_format(read(tmp_path / "clean.csv", labelled=True).content, "clean")
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    items = read(tmp_path / name, labelled=True)
    return encode(items.content, layout, name).tolist(), items.labels.tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("007\n", "007\n\n,,\n"),
        CLEAN.replace("size,colour,label", " Size ,COLOUR, Label"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("1.5,red", "１.５,ｒｅｄ"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n,red", "\nN/A,Red"),
        "label,colour,size\n007,red,1.5\nNA,blue,2.5\n007,red,\n",
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", "|").encode("utf-16-le"),
        CLEAN.replace("1.5", '"1,5"'),
        CLEAN.replace("\n", "\r"),
        ",size,colour,label\n0,1.5,red,007\n0,2.5,blue,NA\n1,,red,007\n",
    ],
)
def test_ordinary_variants_give_the_clean_result(tmp_path, content):
    assert encoded(tmp_path, content) == (ENCODED, ["007", "NA", "007"])


@pytest.mark.parametrize(
    ("delimiter", "other", "size", "is_unclear"),
    [
        (";", "950", 7.688, True),
        (";", "0.125", 7.688, False),
        (";", "2,5", 7688, False),
        (";", "1.234.567", 7688, False),
        (",", "950", 7.688, False),
    ],
)
def test_a_point_that_may_part_thousands_is_named(
    delimiter, other, size, is_unclear, tmp_path, capsys
):
    content = CLEAN.replace(",", delimiter).replace("1.5", "7.688").replace("2.5", other)
    assert encoded(tmp_path, content)[0][0][0] == pytest.approx(size)
    assert ("such as 7.688" in capsys.readouterr().err) == is_unclear


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Survey results\n" + CLEAN, "title above the header"),
        ("Survey results,,\n" + CLEAN, "title"),
        (CLEAN.replace("1.5", "tall").replace("2.5", "short"), "'size'.*row 1 is 'tall'"),
        (CLEAN.replace("1.5", "1 kg").replace("2.5", "2 lb"), "'size'.*units: 'kg', 'lb'"),
        (CLEAN.replace("2.5", "inf"), "'size'.*infinite in data row 2"),
        (CLEAN.replace("colour", "shade"), "missing.*'colour'"),
        (CLEAN.replace("colour", "size"), "2 columns named 'size'"),
        (CLEAN.replace("label", "kind"), "no 'label' column"),
        (CLEAN.replace("NA", ""), "row 2.*has no label"),
        (CLEAN.replace("colour", "Label"), "'Label', 'label' could each be"),
        (bytes(range(256)) * 9, "Cannot read"),
        ("size,colour,label\n", "no rows"),
        ("", "Empty"),
        ("a," * 30_000 + "label\n", "over the limit"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_ambiguous_files_name_the_cause(tmp_path, content, cause):
    with pytest.raises(AcclimateError, match=cause):
        encoded(tmp_path, content)


@pytest.mark.parametrize(
    ("key", "shape"), [("features", (10**6, 10**6)), ("images", (10**3, 10**5, 10**5))]
)
def test_an_oversized_npz_is_refused_from_its_header(tmp_path, key, shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w") as archive,
        archive.open(f"{key}.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(AcclimateError, match="over the limit"):
        read(tmp_path / "a.npz", labelled=False)


def test_tsv_parquet_npz_and_dataframes_agree(table_run, tmp_path):
    classifier, target = acclimate.load(table_run), blob_tables()[1]
    target.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    target[target.columns[::-1]].to_parquet(tmp_path / "a.parquet")
    expected = pd.read_csv(table_run / "predictions.csv")
    for given_as in (tmp_path / "a.tsv", tmp_path / "a.parquet", target):
        pd.testing.assert_frame_equal(
            classifier.predict(given_as), expected, atol=1e-4, check_dtype=False
        )


def test_identifiers_and_extra_columns_are_reported(capsys):
    frame = pd.DataFrame(
        {
            "n": range(30),
            "sampleId": np.arange(30) ** 2,
            "name": [f"p{n}" for n in range(30)],
            "x": np.arange(30) % 7,
        }
    )
    layout = learn_format(frame, "t")
    assert [column.name for column in layout.columns] == ["x"]
    encode(frame.assign(notes=1), layout, "t")
    warnings = capsys.readouterr().err
    assert "'n', 'sampleId', 'name'" in warnings and "'notes'" in warnings


def test_the_targets_label_column_changes_nothing(table_run, tables, tmp_path):
    blob_tables()[1].assign(label="wrong").sample(frac=1, random_state=0).to_csv(
        tmp_path / "t.csv", index=False
    )
    shuffled = acclimate.adapt(tables[0], tmp_path / "t.csv")
    assert np.array_equal(
        shuffled.predict_proba(tables[1]), acclimate.load(table_run).predict_proba(tables[1])
    )


@given(st.text().filter(lambda text: not text.startswith("'")))
def test_text_cells_round_trip_and_never_start_a_formula(text):
    assert from_text_cell(as_text_cell(text)) == text
    assert not as_text_cell(f"={text}").startswith("=")


def test_numbers_stay_as_typed_and_formulas_become_text():
    assert [as_text_cell(c) for c in ("-1", "+", "-1+2", "@a")] == ["-1", "+", "'-1+2", "'@a"]


@pytest.mark.parametrize("recipe", ["auto", "stoc"])
@pytest.mark.parametrize(
    "case", ["lone example", "one-row target", "constant column", "identical", "one column"]
)
def test_awkward_data_works(case, recipe, drawing):
    rows, labels = blobs([20, 20, 1] if case == "lone example" else [20, 20])
    rows = rows[:, :1] if case == "one column" else rows
    if case == "constant column":
        rows[:, 3] = 5
    target = rows[:1] if case == "one-row target" else rows + 0.1 * (case != "identical")
    overrides = {"steps": 30, "width": 32} if recipe == "stoc" else {}
    with drawing():
        classifier = acclimate.adapt((rows, labels), target, recipe=recipe, overrides=overrides)
    assert np.isfinite(classifier.predict_proba(target)).all()
    assert classifier.evaluate((rows, labels))["accuracy"] > (0.5 if case == "one column" else 0.9)


def test_too_many_classes_are_refused():
    with pytest.raises(AcclimateError, match="10,001 classes"):
        acclimate.adapt((np.zeros((10_001, 2)), [f"c{n}" for n in range(10_001)]), np.zeros((5, 2)))
