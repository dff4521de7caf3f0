import gc
import json
import os
import shutil
import signal
import sys
from contextlib import contextmanager
from dataclasses import dataclass

# Set before torch and the hub client load: tests run side by side, and offline.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= {"ACCLIMATE_DEVICE": "cpu", "LIGHTLY_DID_VERSION_CHECK": "True"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The default encoders depend on which weights are at hand, so the developer's must not show.
os.environ["HF_HUB_CACHE"] = os.path.join(os.path.dirname(__file__), "no-hub-cache")

import pytest
from hypothesis import settings
from number_samples import spectra
from samples import TINY, blob_tables, shape_images, write_folder

import acclimate
from acclimate.console import plain_warnings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# torch and its kin are a million objects, which the default thresholds go through again and again.
gc.set_threshold(50_000, 20, 100)


def pytest_collection_modifyitems(items):
    """Whichever test first asks for a shared run pays for it."""
    for item in items:
        if {"image_run", "table_run", "dinov2_folder", "timm_folder"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["ACCLIMATE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def drawing():
    """Runs leave out the report's maps, except under `with drawing():`.

    On tiny data those take longer than the rest of a run. Each kind of data, the awkward tables
    and the pages' tests draw them.
    """
    from acclimate.report import figures

    real = figures.map_points

    @contextmanager
    def patched(function):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(figures, "map_points", function)
            yield

    with patched(lambda *_: None):
        yield lambda: patched(real)


@pytest.fixture(scope="session", autouse=True)
def _faults_of_the_report_show():
    """A user gets a warning and the rest of the page. In a test, only a failed write does."""
    from acclimate.report import html

    html.TOLERATED = acclimate.AcclimateError


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """Flushing guards against a power cut, which no test can cause."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def _warnings_on_stderr():
    """Where a user sees them. pytest would keep them for its own summary."""
    with plain_warnings():
        yield


@dataclass
class Result:
    status: int
    out: str
    err: str

    def refused(self, *phrases):
        """Exit status 2, and a last line that names the cause."""
        assert self.status == 2, self
        message = self.err.splitlines()[-1]
        assert message.startswith("Error: ")
        for phrase in phrases:
            assert phrase in message


@pytest.fixture
def cli(capsys, monkeypatch):
    from acclimate.cli.main import main

    def run(*arguments, ok=False):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["acclimate", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ending:
            main()
        signal.signal(signal.SIGTERM, handler)
        result = Result(ending.value.code or 0, *capsys.readouterr())
        assert not ok or result.status == 0, result.err
        return result

    return run


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    source = write_folder(root / "source", *shape_images(60, seed=0))
    return source, write_folder(root / "target", *shape_images(45, seed=1, shifted=True))


@pytest.fixture(scope="session")
def image_run(folders, tmp_path_factory):
    """Shared between tests: copy it before changing it."""
    out = tmp_path_factory.mktemp("image") / "run"
    overrides = TINY | {"steps": 25, "fallback": False}
    return acclimate.adapt(*folders, out, from_scratch=True, overrides=overrides, quiet=True).folder


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    for name, frame in zip(("source", "target"), blob_tables(), strict=True):
        frame.to_csv(root / f"{name}.csv", index=False)
    return root / "source.csv", root / "target.csv"


@pytest.fixture(scope="session")
def table_run(tables, tmp_path_factory, drawing):
    with drawing():
        return acclimate.adapt(*tables, tmp_path_factory.mktemp("table") / "run", quiet=True).folder


@pytest.fixture
def timm_folder(tmp_path):
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3)})
    timm.models._hub.save_for_hf(model, tmp_path / "timm", safe_serialization=True)
    return tmp_path / "timm"


@pytest.fixture
def dinov2_folder(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=56
    )
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dinov2")
    statistics = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    (tmp_path / "dinov2/preprocessor_config.json").write_text(json.dumps(statistics))
    return tmp_path / "dinov2"


@pytest.fixture(scope="session")
def instruments(tmp_path_factory):
    """A calibration, and labelled spectra from a second instrument."""
    root = tmp_path_factory.mktemp("instruments")
    spectra(150).to_csv(root / "first.csv", index=False)
    spectra(200, 1, instrument=1.5, dose=0.3).to_csv(root / "second.csv", index=False)
    acclimate.adapt(root / "first.csv", root / "second.csv", root / "run", quiet=True)
    return root


@pytest.fixture
def number_run(instruments, tmp_path):
    return shutil.copytree(instruments / "run", tmp_path / "run")
