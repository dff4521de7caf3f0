"""Real processes: killed, and working together over gloo on this machine's loopback."""

import os
import signal
import socket
import sys
from pathlib import Path

import pandas as pd
import processes
import pytest
import torch
import two_ranks
from processes import started, status, wait_for_file
from samples import TINY, flags

import acclimate

pytestmark = pytest.mark.slow

OPTIONS = ["--recipe", "stoc", *flags(TINY | {"steps": 30})]
FORKED = ["--start-method=fork", "--run-path"]

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and binds gloo to lo")


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def torchrun(*options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [processes.torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", *options]


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def test_killed_runs_end_with_the_uninterrupted_predictions(cli, folders, tmp_path):
    cli("adapt", *folders, "--out", tmp_path / "whole", *OPTIONS, ok=True)
    command = ["adapt", *folders, "--out", tmp_path / "run", *OPTIONS]
    for moment in ("checkpoints/swav*.resume", "predictions.csv"):
        with started(tmp_path / "log", processes.command_saving_every_step, *command) as process:
            wait_for_file(process, tmp_path / "run", moment)
            process.kill()
            assert status(process) == -signal.SIGKILL
    cli(*command, ok=True)
    assert (tmp_path / "run/predictions.csv").read_text() == (
        tmp_path / "whole/predictions.csv"
    ).read_text()


@on_linux
def test_two_ranks_give_one_ranks_gradients(tmp_path):
    command = torchrun("--nproc-per-node=2", *FORKED, two_ranks.__file__, tmp_path / "gradients.pt")
    with started(tmp_path / "log", *command) as process:
        assert status(process) == 0
    torch.testing.assert_close(
        torch.load(tmp_path / "gradients.pt"), two_ranks.all_gradients(), rtol=2e-3, atol=2e-4
    )


@on_linux
def test_an_error_of_one_rank_stops_all_for_good_and_reaches_the_user(tmp_path):
    with started(tmp_path / "log", processes.launch_with_a_failing_rank) as process:
        assert status(process) == 1
    log = (tmp_path / "log").read_text()
    assert "CollapseError: rank one's trouble" in log and log.count("a rank started") == 2


@on_linux
def test_two_nodes_finish_a_run_and_so_does_a_launch_whose_worker_is_killed(folders, tmp_path):
    launcher, adapt = torchrun("--nnodes=2"), ["adapt", *folders, *OPTIONS, "--out"]
    # One node starts its worker just as the manual says.
    programs = (["-m", "acclimate"], [*FORKED, processes.__file__])
    first, second = (
        started(
            tmp_path / f"log{n}",
            *launcher,
            f"--node-rank={n}",
            *program,
            *adapt,
            tmp_path / "nodes",
        )
        for n, program in enumerate(programs)
    )
    with first as one, second as other:
        assert [status(one), status(other)] == [0, 0]
    expected = pd.read_csv(tmp_path / "nodes/predictions.csv")
    alone = acclimate.load(tmp_path / "nodes").predict(folders[1])
    pd.testing.assert_frame_equal(alone, expected, atol=1e-4, check_dtype=False)

    command = [processes.command_sharing_imports, *adapt, tmp_path / "killed", "--devices", 2]
    with started(tmp_path / "log", *command) as process:
        wait_for_file(process, tmp_path, "killed/checkpoints/erm*")
        workers = [worker for server in children(process.pid) for worker in children(server)]
        assert len(workers) == 2
        os.kill(workers[-1], signal.SIGKILL)
        assert status(process) == 0
    assert "baseline (erm): already trained" in (tmp_path / "log").read_text()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "killed/predictions.csv"), expected)
