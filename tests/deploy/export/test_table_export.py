"""Tables with categories, dates and gaps as one ONNX file."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from manual_pages import run_example
from text_samples import reviews
from tokenizers import Tokenizer

import acclimate
from acclimate.deploy.export.graph import any_of, spellings
from acclimate.modalities.tables.cells import distinct_text, positions_among

pytestmark = pytest.mark.slow


def orders(count, seed):
    generator = np.random.default_rng(seed)
    hours = pd.to_timedelta(generator.integers(24 * 700, size=count), unit="h")
    frame = pd.DataFrame(
        {
            "order": [f"o{seed}-{n}" for n in range(count)],
            "softmax": generator.normal(size=count).round(3),  # A name that torch uses too.
            "städte (1)": generator.choice(["New York", "Straße", "a.b|c", "Köln"], count),
            "shop": generator.choice([7, 11, 13], count),
            "placed": pd.Timestamp(f"202{seed}-01-01") + hours,
        }
    )
    risk = (frame["placed"].dt.day_of_week > 4) + (frame["städte (1)"] == "Straße") * 1.0
    risk += (frame["shop"] == 7) + frame["softmax"] / 2
    features = frame.iloc[:, 1:].mask(generator.random((count, 4)) < 0.1)
    return frame[["order"]].join(features).assign(label=np.where(risk > 1.7, "late", "on time"))


def test_the_documented_example_agrees_with_predict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {
        "id_column": "order",
        "categorical": "shop",
        "overrides": {"metric": "f1", "positive": "late"},
    }
    classifier = acclimate.adapt(orders(400, 1), recipe="reference", **options)
    classifier.export("model.onnx")
    assert [file.name for file in tmp_path.glob("*.onnx*")] == ["model.onnx"]
    new = orders(300, 2)  # Half of it is later than the source.
    new.loc[:3, "städte (1)"] = ["NEW_YORK", "STRASSE", "Paris", "axb"]
    new.to_csv("new.csv", index=False)

    names = run_example("guides/export.md", tmp_path, "new.csv")
    assert list(names["inputs"]) == ["softmax", "städte (1)", "shop", "placed"]
    expected = classifier.predict_proba("new.csv")
    np.testing.assert_allclose(names["probabilities"], expected, atol=1e-4)
    assert names["labels"] == list(classifier.predict("new.csv")["label"])
    threshold = json.loads(names["session"].get_modelmeta().custom_metadata_map["threshold"])
    assert names["labels"] == list(np.where(expected[:, 0] >= threshold, "late", "on time"))
    assert names["labels"] != list(np.array(classifier.classes)[expected.argmax(1)])


@pytest.mark.parametrize("loosely", [False, True])
@pytest.mark.parametrize(
    "categories",
    [
        ("", "7", "café", "new york", "strasse", "v56.1", "x+(y)", "東京"),
        ("no", "yes"),
        ("007", "7", "a-b", "ab", "n a", "none", "unknown"),
    ],
)
def test_the_file_finds_the_categories_that_python_finds(categories, loosely):
    cells = [
        *categories,
        *(f" {name.upper()} " for name in categories),
        "07",
        "7.0",
        "70",
        "Y",
        "0",
    ]
    cells += [
        "New_York",
        "newyork.",
        "Straße",
        "V 56.1",
        "v5611",
        "cafe",
        "cafe\u0301",
        "NA",
        "a b",
    ]
    rows, values = distinct_text(pd.Series(cells))
    expected = positions_among(categories, values, loosely)[rows]
    for place, pattern in enumerate(spellings(categories, loosely)):
        found = pc.match_substring_regex(pa.array(cells), f"^(?:{any_of([pattern])})$")
        assert found.to_pylist() == list(expected == place)


def test_text_beside_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("acclimate.deploy.export.graph.MOST_ALTERNATIVES", 2)
    frame = reviews(60).join(orders(60, 1)[["softmax", "städte (1)"]])
    classifier = acclimate.adapt(frame, backbone="tf-idf", overrides={"tfidf_width": 8})
    classifier.export(tmp_path / "model.onnx")
    tokenizer = Tokenizer.from_file(str(tmp_path / "model.tokenizer.json"))
    encoded = tokenizer.encode_batch(list(frame["text"]))
    inputs = {
        "input_ids": np.array([one.ids for one in encoded], np.int64),
        "attention_mask": np.array([one.attention_mask for one in encoded], np.int64),
        "softmax": frame["softmax"].to_numpy(np.float32),
        "städte (1)": frame["städte (1)"].fillna("").to_numpy(object),
    }
    (probabilities,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(probabilities, classifier.predict_proba(frame), atol=1e-4)


def test_a_column_with_the_name_of_an_output_is_refused(tmp_path):
    table = orders(60, 1)[["softmax", "städte (1)", "label"]]
    classifier = acclimate.adapt(table.rename(columns={"softmax": "probabilities"}), quiet=True)
    with pytest.raises(acclimate.AcclimateError, match="needs the name 'probabilities' itself"):
        classifier.export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
