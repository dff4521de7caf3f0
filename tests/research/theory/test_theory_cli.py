"""`acclimate theory`, driven as a user would."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from acclimate.cli.theory import app
from acclimate.errors import AcclimateError
from acclimate.research.theory import stoc_studies as sweeps
from acclimate.research.theory import theorems

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def short_grids(monkeypatch):
    monkeypatch.setattr(sweeps, "MARGINS", (0.9, 1.0))
    monkeypatch.setattr(sweeps, "NOISE_LEVELS", (1.0, 3.0))
    monkeypatch.setattr(sweeps, "FEATURE_COUNTS", (1,))
    monkeypatch.setattr(sweeps, "KAPPAS", (0.02, 0.5))
    monkeypatch.setattr(sweeps, "CHECKPOINTS", (0, 2_000))
    monkeypatch.setattr(sweeps, "SAMPLE_SIZES", (10, 1_000))
    monkeypatch.setattr(theorems, "SAMPLE_SIZES", (3_000,))


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def study(command):
    return json.loads(run(f"{command} --json").stdout)


def test_stoc_json_is_the_four_accuracies_alone(tmp_path):
    result = study("stoc --gamma 0.5 --sigma-sp 1 --sigma-in-sq 0.05 --d-in 5 --d-sp 20 -k 10")
    assert result == pytest.approx(
        {"ERM": 0.522290, "ST": 0.5, "CL": 0.618120, "STOC": 1}, abs=1e-5
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "printed"), [("stoc", "0.6181"), ("estimators --l2 1.5 --seeds 2", "pseudo + l2")]
)
def test_a_study_prints_a_table_and_saves_a_figure(tmp_path, command, printed):
    assert printed in run(command).stdout
    assert (tmp_path / f"theory-{command.split()[0]}.png").read_bytes().startswith(b"\x89PNG")


def test_a_figure_with_gaps_leaves_json_output_clean(tmp_path):
    rows = study("limits --seeds 2 --out new/limits.svg")["rows"]
    assert {row["sin_theta"] is None for row in rows} == {True, False}
    assert "<svg" in (tmp_path / "new/limits.svg").read_text()


def test_the_saddle_warning_goes_to_stderr():
    result = run("stoc --gamma 0.25 -k 3 --json")
    assert "saddle" in result.stderr
    assert json.loads(result.stdout)["CL"] > 0.5


@pytest.mark.usefixtures("short_grids")
@pytest.mark.parametrize(
    ("command", "row", "column", "expected"),
    [
        ("features --unlabelled 5000", 1, "on w_in", 4.8779),
        ("sweep noise", 1, "CL", 0.7708),
        ("sweep k", 0, "STOC", 0.7496),
        ("sweep kappa", 0, "CL", None),
        ("pretraining --seeds 1", 1, "STOC", {"mean": 1, "sd": 0}),
        ("samples --seeds 1", 0, "STOC", {"mean": 1, "sd": 0}),
        ("no-shift --seeds 1", 5, "target accuracy", {"mean": 0.5, "sd": 0}),
        ("transfer --seeds 1", 2, "method", "oracle"),
        ("rates --seeds 1", 5, "size", "log-log slope"),
    ],
)
def test_studies(command, row, column, expected):
    assert study(command)["rows"][row][column] == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("short_grids")
def test_a_sweep_locates_the_transition():
    (note,) = study("sweep margin")["notes"]
    assert note.startswith("ST exceeds 0.99 above gamma")
    assert float(note.split()[-1].rstrip(".")) == pytest.approx(0.986, abs=0.005)


@pytest.mark.usefixtures("short_grids")
def test_contrastive_features_tighten_the_margin_bound():
    (row,) = study("margin-bound --seeds 1")["rows"]
    assert row["CL error"]["mean"] < row["CL bound"]["mean"] < row["ERM bound"]["mean"]


def test_theorem_verdicts_on_example_1():
    verdicts = [row["held"] for row in study("theorems")["rows"]]
    assert verdicts == ["yes", "not covered", "yes", "yes", "no", "no", "yes"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("stoc --gamma 0", "gamma is 0"),
        ("stoc --gamma nan", "gamma is nan"),
        ("stoc --sigma-sp -1", "sigma_sp is -1"),
        ("stoc --sigma-in-sq inf", "sigma_in_sq is inf"),
        ("stoc --d-in 0", "d_in is 0"),
        ("stoc --d-sp 1000000", "matrices are dense"),
        ("stoc -k 0", "k is 0"),
        ("stoc -k 26", "from 1 to 25"),
        ("stoc --unlabelled 3", "at least 25"),
        ("stoc --labels 1000000000", "fit in memory"),
        ("stoc --seed -1", "seed is -1"),
        ("stoc --out figure.txt", r"\.png"),
        ("features --kappa 0", "kappa is 0"),
        ("theorems --sigma-sp 0", "divide by the noise"),
        ("rates --seeds 0", "seeds is 0"),
        ("estimators -p 2", "cannot exceed p"),
        ("estimators --tasks 2x1", "Add tasks"),
        ("estimators --tasks sixty", "COUNTxNORM"),
        ("estimators --tasks 0x1,60x1", "COUNTxNORM"),
        ("estimators --sparsity 2", "between r and p"),
        ("estimators --l2 50", "Lower epsilon"),
    ],
)
def test_impossible_parameters_say_what_to_change(command, message):
    with pytest.raises(AcclimateError, match=message):
        run(command)


def test_help_loads_no_numerics_and_the_lab_loads_no_torch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    script = (
        "import sys, acclimate.cli.theory\n"
        "print(sorted({'numpy', 'scipy', 'matplotlib'} & set(sys.modules)))\n"
        "import acclimate.theory\n"
        "print('torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["[]", "False"]


def test_the_relu_encoder_learns_the_toy_model_on_the_table_pipeline(monkeypatch):
    monkeypatch.setattr("acclimate.research.relu_toy.WIDTH", 100)
    rows = {row["method"]: row for row in study("relu --scaled")["rows"]}
    erm, stoc = rows["ERM"], rows["STOC, fine-tuned, FixMatch"]
    assert erm["no shift"]["mean"] > 0.9 > erm["under shift"]["mean"]
    assert stoc["under shift"]["mean"] > erm["under shift"]["mean"] + 0.05
