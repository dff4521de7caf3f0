"""How often a new process hangs when several threads make its first call to OpenVINO at once."""

import argparse
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import torch
from saved import Table, save

from acclimate.compute import one_core_workers
from acclimate.extras import silent_openvino
from acclimate.models.networks import openvino as openvino_graph

THREADS, SHAPE = 3, [4, 8]
FORK = multiprocessing.get_context("fork")


def small_graph():
    return openvino_graph.convert(torch.nn.Linear(8, 2), [torch.zeros(SHAPE)])


def first_calls(graph, locked):
    if not locked:
        openvino_graph._ARRAYS_CROSSING = nullcontext()
    compiled = openvino_graph.Compiled(graph, "float32", THREADS - 1)
    together = threading.Barrier(THREADS)

    def call(batch):
        together.wait()
        return compiled([batch])

    with one_core_workers(THREADS) as workers:
        assert len(list(workers.map(call, [torch.zeros(SHAPE)] * THREADS))) == THREADS


def hangs(graph, locked, patience):
    process = FORK.Process(target=first_calls, args=(graph, locked))
    process.start()
    process.join(patience)
    status = process.exitcode
    process.kill()
    assert status in (None, 0), f"the process failed with status {status}"
    return status is None


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--starts", type=int, default=100)
    arguments.add_argument("--control-starts", type=int, default=20)
    arguments.add_argument("--patience", type=float, default=8, help="seconds for one start")
    options = arguments.parse_args()
    # Converting would do the set-up here, and every forked process would inherit it.
    silent_openvino()
    with ProcessPoolExecutor(1, FORK) as elsewhere:
        graph = elsewhere.submit(small_graph).result()
    rows = [
        [name, starts, sum(hangs(graph, locked, options.patience) for _ in range(starts))]
        for name, locked, starts in (
            ("acclimate", True, options.starts),
            ("The same without its lock", False, options.control_starts),
        )
    ]
    table = Table("Processes that hung", ["Code", "Starts", "Hung"], rows)
    save("first_call", [table])


if __name__ == "__main__":
    main()
