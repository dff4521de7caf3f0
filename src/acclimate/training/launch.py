"""Starting one process for each device, or joining those that torchrun started."""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, start_processes

from acclimate.compute import tune_process, under_torchrun, with_gradients
from acclimate.console import plain_warnings, say
from acclimate.errors import AcclimateError
from acclimate.files import write_bytes
from acclimate.models.networks.hardware import pick_device

RESTARTS = 3
PATIENCE = timedelta(hours=2)
"""Ranks wait this long for each other: one may still be decoding a large data set."""
GRACE_SECONDS = 3
"""When a rank fails, the others get this long to reach the same error and tidy up."""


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
    for _ in range(1 + RESTARTS):
        try:
            with tempfile.TemporaryDirectory(prefix="acclimate-") as folder:
                return _run_workers(devices, Path(folder), partial(work, *arguments))
        except ProcessException as error:
            say(f"A worker process failed: {error}")
    raise AcclimateError(f"The workers failed {RESTARTS + 1} times. Repeat the command to resume.")


def _run_workers(devices: int, folder: Path, work: Callable[[], None]) -> None:
    """Run the workers once. An error that the user must fix is raised again here."""
    threads = max(1, torch.get_num_threads() // devices)
    workers = start_processes(_worker, (devices, threads, folder, work), devices, join=False)
    try:
        while not workers.join(grace_period=GRACE_SECONDS):
            pass
    except ProcessException:
        if mistakes := sorted(folder.glob("mistake-*")):
            raise pickle.loads(mistakes[0].read_bytes()) from None
        raise
    except KeyboardInterrupt:
        for process in workers.processes:
            process.terminate()
        with suppress(ProcessException):
            workers.join(grace_period=10 * GRACE_SECONDS)  # They save a checkpoint first.
        raise


def _worker(rank: int, devices: int, threads: int, folder: Path, work: Callable[[], None]) -> None:
    """Do one rank's work. A user's error goes to a file, since a long one would block a pipe."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(devices))
    torch.set_num_threads(threads)
    tune_process()
    # After an error it leaves at once: an orderly exit could wait for ranks that wait for it.
    try:
        with joined((folder / "ranks").as_uri()), plain_warnings():
            work()
    except AcclimateError as error:
        write_bytes(folder / f"mistake-{rank}", pickle.dumps(error))
        os._exit(2)
    except KeyboardInterrupt:
        os._exit(130)


@contextmanager
def joined(address: str = "env://") -> Iterator[None]:
    """Join the process group that torchrun set up, for a block. A lone process does nothing."""
    if not under_torchrun() or dist.is_initialized():
        yield
        return
    device, rank, ranks = pick_device(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, *_ = next(dist.rendezvous(address, rank, ranks, timeout=PATIENCE))
    store.set_timeout(PATIENCE)
    # torchrun's store outlives a restart, along with the dead workers' addresses in it.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENCE)
    try:
        yield
    except BaseException:
        if device.type != "cuda":  # Closing NCCL waits for ranks that are waiting for this one.
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
