"""Starting one process per device, or joining those that torchrun started."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from acclimate.engine.hardware import pick_device, tune_process
from acclimate.errors import AcclimateError

RESTARTS = 3
PATIENCE = timedelta(hours=2)
"""Ranks wait this long for each other: one may still be decoding a large data set."""


def under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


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
    finally:
        dist.destroy_process_group()


def _worker(work: Callable[..., None], threads: int, *arguments: Any) -> AcclimateError | None:
    torch.set_num_threads(threads)
    tune_process()
    try:
        with joined():
            work(*arguments)
    except AcclimateError as error:
        return error  # The user's mistake: starting the workers again would not help.
    except KeyboardInterrupt:
        os._exit(130)  # The checkpoint is saved, and the other ranks may be gone.
    return None


def launch(devices: int, work: Callable[..., None], *arguments: Any) -> None:
    """Call `work(*arguments)` on every rank. If a worker dies, all start again."""
    if devices < 1:
        raise AcclimateError(f"--devices must be at least 1, not {devices}.")
    if devices == 1 or under_torchrun():
        with joined():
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
    try:
        errors = elastic_launch(config, _worker)(work, threads, *arguments)
    except SignalException as error:
        raise KeyboardInterrupt from error
    except ChildFailedError as error:
        raise AcclimateError(
            f"The workers failed {RESTARTS + 1} times. Repeat the command to resume the run."
        ) from error
    for mistake in filter(None, errors.values()):
        raise mistake
