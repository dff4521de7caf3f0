import shutil

import pytest
from number_samples import spectra

import acclimate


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
