"""The contract that every kind of data in the registry keeps."""

import json
import pickle
import shutil
import signal
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from kinds import KINDS

import acclimate
from acclimate.data.tables import read_predictions
from acclimate.deploy.requests import CSV, JSON, Body
from acclimate.modalities.reading import READERS, modality_of, read
from acclimate.models.formats import Views
from acclimate.report.html import cards
from acclimate.training.loop import Trainer


@dataclass
class Case:
    kind: str
    source: Path
    target: Path
    run: Path
    options: dict

    def adapt(self, out):
        return acclimate.adapt(self.source, self.target, out, **self.options)


@pytest.fixture(scope="module", params=READERS)
def inputs(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    return request.param, *KINDS[request.param].write(root)


@pytest.fixture(scope="module")
def default(inputs, drawing):
    root = inputs[1].parent
    case = Case(*inputs, root / "auto", {"backbone": KINDS[inputs[0]].backbone(root)})
    with drawing():
        case.adapt(case.run)
    return case


@pytest.fixture(scope="module")
def trained(inputs):
    options = {"recipe": "stoc", "overrides": KINDS[inputs[0]].overrides}
    case = Case(*inputs, inputs[1].parent / "stoc", options)
    case.adapt(case.run)
    return case


@pytest.fixture(params=["default", "trained"])
def case(request, inputs):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
def test_the_default_solves_on_fixed_features(default):
    assert json.loads((default.run / "run.json").read_text())["recipe"]["name"] == "frozen"
    assert acclimate.load(default.run, "baseline").evaluate(default.source)["accuracy"] > 0.5


def test_it_knows_its_own_inputs_and_hides_the_targets_labels(default):
    assert read(default.source, labelled=True).kind == default.kind
    assert read(default.target, labelled=False, like=default.kind).labels is None


def test_a_target_of_another_kind_is_refused(default, tmp_path):
    other = "table" if default.kind == "images" else "images"
    with pytest.raises(acclimate.AcclimateError, match=f"Expected {READERS[default.kind].called}"):
        acclimate.adapt(default.source, KINDS[other].write(tmp_path)[1])


@pytest.mark.slow
def test_the_saved_model_repeats_the_runs_predictions(case):
    classifier, saved = acclimate.load(case.run), read_predictions(case.run / "predictions.csv")
    assert classifier.module.layout.kind == case.kind
    again = classifier.predict(case.target).astype({"id": str})
    pd.testing.assert_frame_equal(again, saved[again.columns], atol=1e-4, check_dtype=False)
    truth = read(case.target, labelled=True, like=case.kind).labels
    assert classifier.evaluate(case.target)["accuracy"] == np.mean(again["label"] == truth)


def _request_for(items):
    if isinstance(content := items.content, pd.DataFrame):
        return Body(CSV, content.to_csv(index=False).encode())
    if isinstance(content, list):
        return Body.of([path.read_bytes() for path in content])
    return Body(JSON, json.dumps({"inputs": content.tolist()}).encode())


def test_a_request_and_a_pickle_get_what_predict_gives(default, tmp_path, monkeypatch):
    classifier = pickle.loads(pickle.dumps(acclimate.load(default.run)))
    items = read(default.target, labelled=False, like=default.kind).select(np.arange(5))
    expected = read_predictions(default.run / "predictions.csv")[:5]
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path))
    endpoint = classifier._endpoint
    answer, _ = endpoint.answer(endpoint.accepted(_request_for(items).decoded()))
    assert list(answer["label"]) == list(expected["label"])
    np.testing.assert_allclose(answer["confidence"], expected["confidence"], atol=1e-4)
    sample = Body(JSON, json.dumps(endpoint.sample_request()).encode()).decoded()
    assert len(endpoint.answer(endpoint.accepted(sample))[0]) == 1
    assert not list(tmp_path.rglob("*.sqlite"))  # The feature cache would grow without end.


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_result(trained, tmp_path, monkeypatch, capsys):
    def batch(self, step, original=Trainer.batch):
        if self.stage.name == "train" and step == 1:
            signal.raise_signal(signal.SIGINT)
        return original(self, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "batch", batch)
        trained.adapt(tmp_path)
    trained.adapt(tmp_path)
    assert "at step 2 of" in capsys.readouterr().err
    for name in ("adapted_predictions.csv", "metrics.jsonl"):
        assert (tmp_path / name).read_text() == (trained.run / name).read_text()


def test_strong_views_differ_between_copies_of_one_item(trained):
    model, items = acclimate.load(trained.run).module, read(trained.source, labelled=True)
    rows = modality_of(trained.kind).prepare(items, model.layout).pool.take(np.arange(16) // 8)
    views = Views(**json.loads((trained.run / "run.json").read_text())["recipe"]["views"])
    names = ["plain", "weak", "strong", "contrastive", "local"]
    torch.manual_seed(0)
    made = model.layout.make_views(model.to_inputs(rows), names, views)
    assert torch.equal(made[0], model.to_inputs(rows))
    assert all(len(view[:8].unique(dim=0)) > 1 for view in made[2:])
    with torch.inference_mode():
        assert all(model(view).isfinite().all() for view in made)


@pytest.mark.slow
def test_check_finds_a_target_that_repeats_the_source(default):
    findings = acclimate.check(default.source, default.source)
    assert findings["duplicates"]["across"]["count"] == findings["counts"]["target"] > 0
    assert findings["plan"]


@pytest.mark.slow
def test_the_pages_show_its_items_and_the_audit_scores_them(default, tmp_path):
    run = shutil.copytree(default.run, tmp_path / "run")
    items = read(default.target, labelled=True, like=default.kind)
    assert cards(items, [0]) != cards(items, [1])
    assert "Least certain predictions" in (run / "report.html").read_text()
    assert Path(acclimate.audit(run, size=6)["page"]).exists()
    sheet = pd.read_csv(run / "audit.csv", dtype=str)
    truth = dict(zip(map(str, items.ids), items.labels, strict=True))
    sheet.assign(label=sheet["id"].map(truth)).to_csv(run / "audit.csv", index=False)
    assert acclimate.audit(run, labels=run / "audit.csv")["labelled"] == 6


@pytest.mark.slow
def test_it_is_updated_and_monitored(case):
    items = read(case.target, labelled=True, like=case.kind)
    new = acclimate.update(case.run, labels=pd.DataFrame({"id": items.ids, "label": items.labels}))
    saved = read_predictions(new.folder / "predictions.csv")
    assert new.predict(case.target)["label"].tolist() == saved["label"].tolist()
    assert new.summary["cross_validated"] == len(items)
    usual = acclimate.monitor(new.folder, case.target)
    assert (usual["status"], usual["shift"], usual["count"]) == ("ok", 0, len(items))
    assert usual["class_shares"] == pytest.approx(usual["usual_shares"])
    one_item = acclimate.monitor(new.folder, replace(items, labels=None).select(np.zeros(60, int)))
    assert one_item["status"] != "ok" and max(one_item["class_shares"].values()) == 1


@pytest.mark.slow
def test_the_export_agrees_with_the_model(case, tmp_path):
    if KINDS[case.kind].has_own_export_test:
        pytest.skip("in this kind's own tests")
    classifier = acclimate.load(case.run)
    assert classifier.export(tmp_path / "model.onnx") < 1e-4
    notes = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta()
    assert json.loads(notes.custom_metadata_map["classes"]) == classifier.classes


def test_a_warning_is_pythons_own_and_comes_every_time(tmp_path):
    source, _ = KINDS["images"].write(tmp_path)
    (source / "notes.md").touch()
    with pytest.warns(UserWarning, match="notes.md") as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            read(source, labelled=True)
    assert len(shown) == 2
