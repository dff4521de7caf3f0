"""What differs on Windows, on Apple's GPUs and across processes."""

import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from acclimate.cli.main import main
from acclimate.errors import CollapseError
from acclimate.modalities.images.augment import beside
from acclimate.models.networks.network import load_tensors, save_tensors
from acclimate.training import launch


@pytest.mark.parametrize(("device", "is_safe"), [("cuda", True), ("mps", False)])
def test_only_copies_to_cuda_run_behind(device, is_safe):
    values = SimpleNamespace(to=lambda _, non_blocking: non_blocking)
    assert beside(values, SimpleNamespace(device=torch.device(device))) == is_safe


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loaded_tensors_leave_their_file_free_to_replace(tmp_path):
    save_tensors(tmp_path / "a.safetensors", {"a": torch.ones(5), "none": torch.ones(0)}, {})
    tensors, _ = load_tensors(tmp_path / "a.safetensors", "")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text() and tensors["a"].sum() == 5


def test_a_pipe_in_a_windows_code_page_takes_any_text(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    monkeypatch.setattr(sys, "argv", ["acclimate", "--help"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit):
        main()
    print("rosé 犬", end="")
    assert pipe.buffer.getvalue().endswith(b"ros\xe9 \\u72ac")


def test_a_rank_that_fails_alone_dies_and_its_error_reaches_the_user(monkeypatch, tmp_path):
    def collapse():
        raise CollapseError("rank one's trouble")

    def run_rank(rank):
        monkeypatch.setenv("RANK", str(rank))
        launch._worker(collapse, torch.get_num_threads(), tmp_path)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(launch, "under_torchrun", lambda: False)
    monkeypatch.setattr(launch, "tune_process", lambda: None)
    monkeypatch.setattr(launch, "GRACE_SECONDS", 0)
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit, match="2"):  # The launcher then stops the other ranks.
        run_rank(1)
    run_rank(0)  # Started again, a rank does no work.
    with pytest.raises(CollapseError, match="rank one's trouble"):
        launch._raise_mistake(tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
