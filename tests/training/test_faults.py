import errno
import json
import shutil
import signal
from pathlib import Path

import pytest
from samples import TINY, flags

from acclimate.store.run import Run
from acclimate.training.loop import Trainer

OPTIONS = ["--recipe", "stoc", *flags(TINY | {"steps": 30})]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def interrupted(cli, folders, tmp_path, monkeypatch):
    """The command of a run that Ctrl-C stopped in its last stage."""
    command = ("adapt", *folders, "--out", tmp_path / "run", *OPTIONS)

    def batch(self, step, original=Trainer.batch):
        if self.stage.method == "fixmatch" and step == 11:
            signal.raise_signal(signal.SIGINT)
        return original(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "batch", batch)
        result = cli(*command)
    assert result.status == 130 and "Repeat the command" in result.err
    return command


@pytest.mark.slow
def test_after_ctrl_c_the_command_resumes_to_the_same_result(cli, interrupted, folders, tmp_path):
    cli("predict", tmp_path / "run", folders[1], "--out", tmp_path / "p.csv").refused(
        "not finished"
    )
    assert "at step 12 of 30" in cli(*interrupted, ok=True).err
    cli("adapt", *folders, "--out", tmp_path / "whole", *OPTIONS, ok=True)
    for name in ("predictions.csv", "metrics.jsonl"):
        assert (tmp_path / "run" / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_nothing_is_silently_overwritten(cli, tables, table_run, tmp_path):
    run = shutil.copytree(table_run, tmp_path / "run")
    before = contents(run)
    assert "Nothing was changed" in cli("adapt", *tables, "--out", run, ok=True).err
    cli("adapt", *tables, "--out", run, "--seed", 1).refused("finished run with other settings")
    cli("adapt", tables[0], tables[0], "--out", run).refused("the target has changed")
    cli("adapt", *tables, "--out", tmp_path).refused("already holds other files")
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_kept(cli, interrupted, tmp_path):
    (checkpoint,) = (tmp_path / "run").rglob("*.resume")
    damaged = checkpoint.read_bytes()[:-40] + bytes(range(40))
    checkpoint.write_bytes(damaged)
    cli(*interrupted).refused(checkpoint.name, "damaged", "Delete that file")
    assert checkpoint.read_bytes() == damaged
    checkpoint.unlink()
    assert "already trained" in cli(*interrupted, ok=True).err


@pytest.mark.slow
def test_a_full_disk_destroys_nothing(cli, interrupted, tmp_path, monkeypatch):
    def write_half(path, content, original=Path.write_bytes):
        original(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half)
        cli(*interrupted).refused("No space left on device")
    assert contents(tmp_path) == before
    cli(*interrupted, ok=True)


def test_a_second_process_is_turned_away(cli, tables, tmp_path):
    with Run(tmp_path).locked():
        cli("adapt", *tables, "--out", tmp_path).refused("Another process")


def test_running_out_of_memory_names_the_setting(cli, folders, tmp_path, monkeypatch):
    def learn(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(Trainer, "learn", learn)
    cli("adapt", *folders, "--out", tmp_path, *OPTIONS).refused("out of memory", "batch_size")


@pytest.mark.slow
def test_a_collapse_stops_a_named_recipe_and_makes_auto_fall_back(cli, tables, tmp_path):
    options = ["--backbone", "mlp", *flags({"steps": 10, "pretrain.learning_rate": 1e30})]
    cli("adapt", *tables, "--out", tmp_path / "a", "--recipe", "stoc", *options).refused(
        "not finite"
    )
    result = cli("adapt", *tables, "--out", tmp_path / "b", *options, ok=True)
    assert "source-only model" in result.out and "collapsed" in result.out
    assert json.loads((tmp_path / "b/summary.json").read_text())["delivered"] == "baseline"
