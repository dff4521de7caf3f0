"""A model that fails is told from a request that is wrong."""

import json
import shutil

import pytest
from servers import ROW, options_for, served
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import acclimate
from acclimate.deploy.serve import app
from acclimate.deploy.serve.service import trial_request
from acclimate.store.run import Run


def adapted(source, columns, folder):
    source.drop(columns="label").to_csv(path := folder / "target.csv", index=False)
    estimator = make_pipeline(
        make_column_transformer((OneHotEncoder(), columns)), LogisticRegression()
    )
    estimator.fit(source[["age", "dose", "ward"]], source["label"])
    options = {"id_column": "patient", "estimator": estimator, "quiet": True}
    return acclimate.adapt(source, path, folder / "run", **options).folder


@pytest.fixture(scope="module")
def strict(target, tmp_path_factory):
    """It takes the age for a category, and so refuses the made-up row's median of 60."""
    source = target[:60].assign(age=range(1, 120, 2))
    return adapted(source, ["age", "ward"], tmp_path_factory.mktemp("strict"))


def break_with(error, monkeypatch):
    def fail(*_):
        raise error.with_traceback(None)

    monkeypatch.setattr(LogisticRegression, "predict_proba", fail)


@pytest.mark.parametrize("error", [AttributeError("no '_fill_dtype'"), ValueError("bad dtype")])
def test_a_model_that_cannot_answer_is_not_served(error, strict, tmp_path, monkeypatch, cli):
    run = shutil.copytree(strict, tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    summary["versions"]["scikit-learn"] = "1.0.0"
    (run / "summary.json").write_text(json.dumps(summary))
    break_with(error, monkeypatch)
    monkeypatch.setattr(app, "run_server", lambda *_: None)
    cli("serve", run, "--model", "baseline").refused(str(error), "scikit-learn 1.0.0 (now")


def test_a_sound_model_that_refuses_the_made_up_row_is_served(strict, tmp_path):
    endpoint, run = options_for(strict).endpoint(), shutil.copytree(strict, tmp_path / "run")
    assert len(trial_request(Run(run), endpoint)) > 1
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"target": str(tmp_path / "gone.csv")}))
    assert trial_request(Run(run), endpoint) is None


def test_a_fault_of_the_model_is_a_500_and_fails_the_ping(strict, monkeypatch, capsys):
    with served(options_for(strict)) as own:
        assert own.post({"inputs": ROW | {"ward": "unknown"}})[0] == 400
        with monkeypatch.context() as patch:
            break_with(ValueError("cannot take 'north'"), patch)
            assert [own.post({"inputs": ROW})[0] for _ in range(3)] == [500] * 3
            assert own.ask("GET", "/ping")[0] == 503
        assert own.ask("GET", "/ping")[0] == own.post({"inputs": ROW})[0] == 200
    log = capsys.readouterr().err
    assert log.count("ValueError: cannot take") == 1 and "'north'" not in log
