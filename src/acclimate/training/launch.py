"""Starting one process per device, or joining those that torchrun started."""

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from acclimate import errors
from acclimate.compute import tune_process, under_torchrun, with_gradients
from acclimate.console import plain_warnings
from acclimate.errors import AcclimateError
from acclimate.files import write_bytes
from acclimate.models.networks.hardware import pick_device

RESTARTS = 3
PATIENCE = timedelta(hours=2)
"""Ranks wait this long for each other: one may still be decoding a large data set."""
GRACE_SECONDS = 3
"""How long a rank with an error lets the others reach the same error and tidy up."""


@contextmanager
def joined() -> Iterator[None]:
    if not under_torchrun() or dist.is_initialized():
        yield
        return
    device = pick_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=PATIENCE))
    # The launcher's store outlives a restart, along with the dead workers' addresses in it.
    attempt = dist.PrefixStore(
        f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store
    )
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=attempt, rank=rank, world_size=world_size, timeout=PATIENCE
    )
    try:
        yield
    except BaseException:
        if device.type != "cuda":  # Closing NCCL waits for ranks that are waiting for this one.
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def _leave_mistake(error: AcclimateError, mistakes: Path) -> None:
    """Return if every rank has failed too. Otherwise die, so that the launcher stops the rest."""
    note = mistakes / f"{os.environ['RANK']}.{type(error).__name__}"
    write_bytes(note, str(error).encode(errors="backslashreplace"))
    deadline = time.monotonic() + GRACE_SECONDS
    while len(_notes(mistakes)) < int(os.environ["WORLD_SIZE"]):
        if time.monotonic() > deadline:
            os._exit(2)
        time.sleep(0.02)


def _notes(mistakes: Path) -> list[Path]:
    return sorted(mistakes.glob("[0-9]*"))


def _raise_mistake(mistakes: Path) -> None:
    for note in _notes(mistakes):
        raise getattr(errors, note.suffix[1:], AcclimateError)(note.read_text("utf-8"))


def _worker(work: Callable[..., None], threads: int, mistakes: Path, *arguments: Any) -> None:
    if _notes(mistakes):
        return  # The user's mistake: trying again would not help.
    torch.set_num_threads(threads)
    tune_process()
    try:
        with joined(), plain_warnings():
            work(*arguments)
    except AcclimateError as error:
        _leave_mistake(error, mistakes)
    except KeyboardInterrupt:
        os._exit(130)  # The checkpoint is saved, and the other ranks may be gone.


def launch(devices: int, work: Callable[..., None], *arguments: Any) -> None:
    """Call `work(*arguments)` on every rank. If a worker dies, all start again."""
    if devices < 1:
        raise AcclimateError(f"--devices must be at least 1, not {devices}.")
    if devices == 1 or under_torchrun():
        with joined(), with_gradients():
            return work(*arguments)
    kind = pick_device().type
    available = {"cuda": torch.cuda.device_count(), "mps": 1}.get(kind, os.cpu_count() or 1)
    if devices > available:
        raise AcclimateError(f"--devices is {devices}, but this machine has {available} ({kind}).")

    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=devices,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=RESTARTS,
    )
    threads = max(1, torch.get_num_threads() // devices)
    with tempfile.TemporaryDirectory(prefix="acclimate-") as folder:
        try:
            elastic_launch(config, _worker)(work, threads, Path(folder), *arguments)
        except SignalException as error:
            raise KeyboardInterrupt from error
        except ChildFailedError as error:
            _raise_mistake(Path(folder))
            raise AcclimateError(
                f"The workers failed {RESTARTS + 1} times. Repeat the command to resume the run."
            ) from error
        _raise_mistake(Path(folder))
