import numpy as np
import onnxruntime
import pytest
from number_samples import houses

import acclimate

pytestmark = pytest.mark.slow


def test_the_file_gives_the_number_and_its_interval(tmp_path):
    target = houses(60, 1, larger=1)
    model = acclimate.adapt(houses(200), target, quiet=True)
    assert model.export(tmp_path / "price.onnx") < 1e-4
    session = onnxruntime.InferenceSession(tmp_path / "price.onnx")
    feeds = {name: target[name].to_numpy(np.float32) for name in ("size", "age")}
    feeds["district"] = target["district"].to_numpy(object)
    names = [output.name for output in session.get_outputs()]
    assert names == ["label", "low", "high"]
    assert np.allclose(np.transpose(session.run(None, feeds)), model.predict(target)[names], 1e-4)
    assert session.get_modelmeta().custom_metadata_map["level"] == "0.9"
