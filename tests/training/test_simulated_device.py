"""What the simulated device refuses, and runs on a simulated MPS, which refuses the most."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from kinds import KINDS
from simulated_device import simulated
from test_gpu import RUNS, adapted, adapted_network, on

MISTAKES = {
    "mixed operands": lambda there: there + torch.ones(2, 2),
    "a mixed list": lambda there: torch.cat([torch.ones(2, 2), there]),
    "a module left behind": lambda there: torch.nn.Linear(2, 2)(there),
    "inputs left behind": lambda _: copy.deepcopy(torch.nn.Linear(2, 2).to("mps"))(torch.ones(2)),
    "an index on the device": lambda there: torch.ones(2)[there[0].long()],
    "numpy": lambda there: there[0].numpy(),
    "asarray": np.asarray,
    "a generator of the CPU": lambda there: there.uniform_(generator=torch.Generator()),
    "float64": lambda there: there.double(),
    "float64 from NumPy": lambda _: torch.from_numpy(np.ones(2)).to("mps"),
    "a second thread": lambda there: ThreadPoolExecutor(1).submit(there.sum).result(),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_device_refuses(mistake):
    with simulated("mps"):
        there = torch.ones(2, 2, device="mps")
        assert (there[torch.tensor([0])] * torch.tensor(3)).cpu().numpy().tolist() == [[3, 3]]
        with pytest.raises((RuntimeError, TypeError), match=r"(?i)mps"):
            MISTAKES[mistake](there)


@pytest.mark.slow
def test_a_users_network_is_adapted_and_given_back_on_mps(tmp_path):
    with simulated("mps"), on("mps"):
        run, _ = adapted_network()
        assert run.export(tmp_path / "out", format="torch") < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(f"trained {kind}" for kind in KINDS), "frozen series"])
def test_a_run_is_made_on_mps(name, tmp_path):
    with simulated("mps"), on("mps"):
        run, target = adapted(tmp_path, *RUNS[name])
        assert run.module.device.type == "mps"
        assert np.isfinite(run.predict_proba(target)).all()
