"""Real processes, over gloo on this machine's loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
import two_ranks
from samples import TINY, flags

import acclimate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and binds gloo to lo")
OPTIONS = ["--recipe", "stoc", *flags(TINY | {"steps": 40})]


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def torchrun(*options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *address, *options]


def test_two_ranks_give_one_ranks_gradients(tmp_path):
    command = [*torchrun("--nproc-per-node=2"), two_ranks.__file__, tmp_path / "gradients.pt"]
    subprocess.run(command, check=True, timeout=120)
    torch.testing.assert_close(
        torch.load(tmp_path / "gradients.pt"), two_ranks.all_gradients(), rtol=2e-3, atol=2e-4
    )


def workers_of(pid):
    children = " ".join(
        path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")
    ).split()
    return [
        int(child)
        for child in children
        if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes()
    ]


def test_two_nodes_finish_a_run_and_so_does_a_launch_whose_worker_is_killed(folders, tmp_path):
    launcher, adapt = (
        torchrun("--nnodes=2"),
        ["-m", "acclimate", "adapt", *folders, *OPTIONS, "--out"],
    )
    nodes = [
        subprocess.Popen([*launcher, f"--node-rank={n}", *adapt, tmp_path / "nodes"])
        for n in (0, 1)
    ]
    assert [node.wait(120) for node in nodes] == [0, 0]
    expected = pd.read_csv(tmp_path / "nodes/predictions.csv")
    alone = acclimate.load(tmp_path / "nodes").predict(folders[1])
    pd.testing.assert_frame_equal(alone, expected, atol=1e-4, check_dtype=False)

    command = [sys.executable, *adapt, tmp_path / "killed", "--devices", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not list(tmp_path.glob("killed/checkpoints/erm*")):
            time.sleep(0.01)
        os.kill(workers_of(process.pid)[-1], signal.SIGKILL)
        log = process.communicate(timeout=120)[1]
    assert process.returncode == 0 and "baseline (erm): already trained" in log
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "killed/predictions.csv"), expected)
