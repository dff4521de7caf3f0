"""What differs on Windows and on Apple's GPUs."""

import io
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from acclimate.cli.main import main
from acclimate.modalities.images.augment import beside
from acclimate.models.networks.network import load_tensors, save_tensors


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
