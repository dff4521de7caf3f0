"""No --out may name a file that a run needs."""

import shutil

import pytest

import acclimate
from acclimate.store.outputs import refuse_run_file

pytestmark = pytest.mark.slow


@pytest.fixture
def run(table_run, tmp_path):
    return shutil.copytree(table_run, tmp_path / "run")


def test_every_file_of_a_used_run_is_protected(run, tables, tmp_path):
    acclimate.audit(run, size=5)
    acclimate.audit(run, size=5, teach=True)
    acclimate.monitor(run, tables[1], quiet=True)
    (tmp_path / "link").symlink_to(run)
    others = [tmp_path / "link/labels.json", run / "models/../Predictions.CSV"]
    for path in [*run.rglob("*"), *others]:
        with pytest.raises(acclimate.AcclimateError, match="belongs to the run"):
            refuse_run_file(path)


@pytest.mark.parametrize("name", ["labels.json", "predictions.csv", "models/new"])
def test_every_command_refuses(cli, run, tables, name):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in run.rglob("*")}

    before, (source, target) = contents(), tables
    for arguments in (
        ("predict", run, target),
        ("export", run),
        ("adapt", source, target),
        ("update", run, "--target", source),
    ):
        cli(*arguments, "--out", run / name).refused("belongs to the run")
    assert contents() == before


def test_a_users_own_file_may_lie_in_the_run_and_be_rewritten(cli, run, tables):
    for _ in range(2):
        cli("predict", run, tables[1], "--out", run / "june.csv", ok=True)
