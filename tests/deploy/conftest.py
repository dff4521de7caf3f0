import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import acclimate


def patients(count, seed, older=0):
    """About a fifth come back. The classes need trees, and cells have categories and gaps."""
    generator = np.random.default_rng(seed)
    age = generator.normal(60 + older, 10, count).round().astype(int)
    dose = generator.normal(size=count).round(3)
    ward = generator.choice(["north", "south", "east", "007"], count)
    dose[generator.random(count) < 0.1] = np.nan
    risk = 3 * (np.abs(age - 60) > 10) * np.isin(ward, ["north", "007"]) + 2 * np.isnan(dose)
    is_back = generator.random(count) < expit(risk + np.nan_to_num(dose) - 3)
    frame = pd.DataFrame({"age": age, "dose": dose, "ward": ward})
    frame.insert(0, "patient", [f"p{seed}-{number}" for number in range(count)])
    return frame.assign(label=np.where(is_back, "back", "home"))


@pytest.fixture(scope="session")
def target():
    return patients(600, 1, older=2)


@pytest.fixture(scope="session")
def rows(target):
    return target.drop(columns="label")


@pytest.fixture(scope="session")
def clinic(rows, tmp_path_factory):
    """Shared between tests: copy its folder before changing it."""
    out = tmp_path_factory.mktemp("clinic") / "run"
    return acclimate.adapt(patients(900, 0), rows, out, id_column="patient", quiet=True)


@pytest.fixture(scope="session")
def doses(target):
    """A model of a number, in a temporary run."""
    source = target.dropna().assign(label=lambda rows: rows["age"] / 10 + rows["dose"])
    return acclimate.adapt(source[:120], id_column="patient", task="regression", quiet=True)
