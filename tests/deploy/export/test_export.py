import json

import numpy as np
import onnxruntime
import pytest
from manual_pages import run_example
from PIL import Image
from samples import blob_tables, shape_images

import acclimate

pytestmark = pytest.mark.slow


def assert_same(session, inputs, expected):
    (probabilities,) = session.run(None, {session.get_inputs()[0].name: inputs})
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)
    assert np.array_equal(probabilities.argmax(1), expected.argmax(1))


def test_an_image_model_takes_any_batch_and_size(cli, image_run, tmp_path):
    cli("export", image_run, "--out", tmp_path / "model.onnx", ok=True)
    assert [file.name for file in tmp_path.glob("*.onnx*")] == ["model.onnx"]
    session, classifier = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        acclimate.load(image_run),
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classifier.classes
    for images in (
        shape_images(1)[0],
        shape_images(7, side=48)[0][:, :37],
        shape_images(3)[0][:, 3:12],
    ):
        assert_same(session, np.ascontiguousarray(images), classifier.predict_proba(images))
    Image.fromarray(shape_images(1)[0][0]).save(photo := tmp_path / "photo.jpg")
    example = run_example("guides/export.md", tmp_path, "photo.jpg")
    assert [example["label"]] == classifier.predict(photo)["label"].tolist()


@pytest.mark.parametrize(("recipe", "overrides"), [("frozen", {}), ("st", {"steps": 10})])
def test_a_table_model_takes_raw_columns_with_gaps(recipe, overrides, tmp_path):
    source, target = blob_tables()
    source.iloc[::7, 1] = target.iloc[::5, 1] = target.iloc[::3, 4] = np.nan
    classifier = acclimate.adapt(source, target, recipe=recipe, overrides=overrides)
    classifier.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    assert_same(session, target[columns].to_numpy(np.float32), classifier.predict_proba(target))


def test_a_model_too_large_for_one_file_keeps_its_weights_beside_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("acclimate.deploy.export.onnx_file.MOST_BYTES", 0)
    source, target = blob_tables()
    classifier = acclimate.adapt(source, recipe="erm", overrides={"steps": 2})
    classifier.export(tmp_path / "model.onnx")
    assert sorted(file.name for file in tmp_path.glob("*.onnx*")) == [
        "model.onnx",
        "model.onnx.data",
    ]
    assert "Keep model.onnx.data beside" in capsys.readouterr().err
    rows = target.drop(columns="label").to_numpy(np.float32)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_same(session, rows, classifier.predict_proba(target))
