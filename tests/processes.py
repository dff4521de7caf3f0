"""Real processes, forked from one server that has imported torch, which takes seconds each time."""

import multiprocessing
import os
import sys
import time
from contextlib import contextmanager
from functools import partial

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["acclimate.api", "acclimate.pipeline.job", "torch._dynamo", "torch.distributed.run"]
)


def _enter(environment, log, function, *arguments):
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    function(*arguments)


@contextmanager
def started(log, function, *arguments):
    """What the process prints goes to the file `log`."""
    process = CONTEXT.Process(
        target=_enter, args=(dict(os.environ), log, function, *map(str, arguments))
    )
    process.start()
    try:
        yield process
    finally:
        process.terminate()  # Unlike a kill, this lets a launcher stop its workers.
        process.join()
        print(log.read_text() if log.exists() else "")


def status(process):
    process.join(180)
    return process.exitcode


def wait_for_file(process, folder, pattern):
    while process.is_alive() and not list(folder.glob(pattern)):
        time.sleep(0.01)


def command(*arguments):
    from acclimate.cli.main import main

    sys.argv = ["acclimate", *arguments]
    try:
        main()
    except SystemExit as ending:  # torchrun expects a forked worker to return.
        if ending.code:
            raise


def command_saving_every_step(*arguments):
    from acclimate.training import loop

    loop.SECONDS_BETWEEN_CHECKPOINTS, loop.CHECKPOINT_TIME_SHARE = 0, 1
    command(*arguments)


def command_sharing_imports(*arguments):
    """Its workers get their work pickled, as spawned ones do, but import torch once in all."""
    from acclimate.training import launch

    launch.start_processes = partial(launch.start_processes, start_method="forkserver")
    command(*arguments)


def _fail_on_rank_one():
    import torch.distributed

    from acclimate.errors import CollapseError

    print("a rank started", flush=True)
    torch.distributed.barrier()  # Or rank one may be gone before rank zero has connected.
    if os.environ["RANK"] == "1":
        raise CollapseError("rank one's trouble" + "." * 100_000)  # More than a pipe holds.
    time.sleep(600)


def launch_with_a_failing_rank():
    from acclimate.training import launch

    launch.start_processes = partial(launch.start_processes, start_method="fork")
    launch.GRACE_SECONDS = 0.5
    launch.launch(2, _fail_on_rank_one)


def torchrun(*arguments):
    from torch.distributed.run import main

    main(arguments)


if __name__ == "__main__":
    command(*sys.argv[1:])
