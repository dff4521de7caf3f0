"""`acclimate serve` beside `mlflow models serve` on a plain LightGBM pipeline, and under load.

Both servers are started here, on 127.0.0.1. Memory and CPU time are read from /proc.
"""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import numpy as np
import pandas as pd
from saved import Table, save
from suites import acclimate, pairs, parser

PAIRS = ("heart-cleveland-hungary", "adult-college-degree", "readmission-emergency-referral")
ROUNDS, SINGLE_ROWS, BATCHES, BATCH_ROWS = 10, 30, 2, 1000
CLIENTS, STEPS = 16, 5
SECONDS_TO_START = 120


def save_peer(source, folder, has_signature):
    """Whole numbers are declared as floats, as MLflow advises, so that a gap is accepted."""
    import mlflow.sklearn
    from lightgbm import LGBMClassifier
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OrdinalEncoder

    rows, labels = source.drop(columns="label"), source["label"]
    words = list(rows.select_dtypes(exclude="number"))
    rows = rows.astype({name: float for name in rows if name not in words})
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = make_column_transformer((codes, words), remainder="passthrough")
    pipeline = make_pipeline(columns, LGBMClassifier(verbosity=-1, n_jobs=1)).fit(rows, labels)
    mlflow.sklearn.save_model(
        pipeline,
        folder,
        serialization_format="cloudpickle",
        signature=has_signature and mlflow.models.infer_signature(rows),
        pip_requirements=[],
    )


def read_rows(path):
    rows = pd.read_csv(path, keep_default_na=False, na_values=[""], low_memory=False)
    return rows.fillna(dict.fromkeys(rows.select_dtypes(exclude="number"), ""))


def request_for(rows):
    return json.dumps({"dataframe_split": rows.to_dict("split", index=False)}).encode()


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def get(self, path):
        connection = self.connect()
        connection.request("GET", path)
        return connection.getresponse().read()

    def _facts(self):
        """The fields of /proc/PID/stat from the third on, for each process of the server."""
        for path in Path("/proc").glob("[0-9]*/stat"):
            try:
                fields = path.read_text().rpartition(")")[2].split()
            except OSError:
                continue
            if int(fields[3]) == self.process.pid:  # Its session.
                yield fields

    def cpu_seconds(self):
        return sum(int(one[11]) + int(one[12]) for one in self._facts()) / os.sysconf("SC_CLK_TCK")

    def megabytes(self):
        return sum(int(one[21]) for one in self._facts()) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def started(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *map(str, arguments), "--host", "127.0.0.1", f"--port={port}"]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        server, deadline = Server(process, port), time.monotonic() + SECONDS_TO_START
        try:
            while True:
                try:
                    server.get("/ping")
                    break
                except OSError:
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise SystemExit(log.read().decode()) from None
                    time.sleep(0.2)
            yield server
        finally:
            if process.poll() is None:
                os.killpg(process.pid, 15)  # MLflow's server is a child of its command.
            process.wait()


def post(connection, body):
    connection.request("POST", "/invocations", body, {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, response.read()


def timed(server, bodies):
    connection, seconds = server.connect(), []
    for body in bodies:
        began = time.perf_counter()
        status, answer = post(connection, body)
        seconds.append(time.perf_counter() - began)
        assert status == 200, answer[:1000]
    return seconds


def in_turn(servers, rounds):
    """Each server's seconds for every request, and its CPU seconds a request.

    They take turns, so that whatever else the machine does falls on all alike.
    """
    seconds = {name: [] for name in servers}
    for server in servers.values():
        timed(server, rounds[0])
    before = {name: server.cpu_seconds() for name, server in servers.items()}
    for bodies in rounds:
        for name, server in servers.items():
            seconds[name] += timed(server, bodies)
    return {
        name: (np.array(own), (servers[name].cpu_seconds() - before[name]) / len(own))
        for name, own in seconds.items()
    }


def run_for(pair, out):
    if not (out / pair.name / "summary.json").exists():
        acclimate("adapt", pair.source, pair.target, "--out", out / pair.name)
    return out / pair.name


def agreement(server, run, pair, scratch):
    """The share of served labels that are those of `acclimate predict`."""
    acclimate("predict", run, pair.target, "--out", scratch / "predicted.csv")
    expected = pd.read_csv(scratch / "predicted.csv", dtype=str)["label"]
    _, answer = post(server.connect(), request_for(read_rows(pair.target).drop(columns="label")))
    return 100 * np.mean(pd.DataFrame(json.loads(answer)["predictions"])["label"] == expected)


def side_by_side(pair, out):
    run, rows = run_for(pair, out), read_rows(pair.target).drop(columns="label")

    def rounds(requests, size):
        drawn = (rows.sample(size, replace=True, random_state=n) for n in range(ROUNDS * requests))
        bodies = list(map(request_for, drawn))
        return [bodies[start::ROUNDS] for start in range(ROUNDS)]

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {"acclimate": stack.enter_context(started("acclimate", "serve", run))}
        for name, has_signature in (("MLflow", True), ("MLflow, no signature", False)):
            save_peer(read_rows(pair.source), folder := scratch / str(has_signature), has_signature)
            command = "mlflow", "models", "serve", "-m", folder, "--env-manager", "local"
            servers[name] = stack.enter_context(started(*command))
        singles = in_turn(servers, rounds(SINGLE_ROWS, 1))
        batches = in_turn(servers, rounds(BATCHES, BATCH_ROWS))
        same = agreement(servers["acclimate"], run, pair, scratch)
    for name in servers:
        (seconds, cpu), (batch_seconds, batch_cpu) = singles[name], batches[name]
        yield [
            f"{pair.family}, {rows.shape[1]} columns",
            name,
            *(1000 * np.quantile(seconds, [0.5, 0.95])).tolist(),
            1000 * cpu,
            f"{BATCH_ROWS / np.median(batch_seconds):,.0f}",
            1000 * batch_cpu,
            same if name == "acclimate" else "",
        ]


def under_load(pair, out, requests, every):
    rows = read_rows(pair.target).drop(columns="label")
    bodies = [request_for(rows[n : n + 1]) for n in range(len(rows))]

    def client(number):
        connection, failed = server.connect(), 0
        for turn in range(number, requests // STEPS, CLIENTS):
            try:
                failed += post(connection, bodies[turn % len(bodies)])[0] != 200
            except (OSError, http.client.HTTPException):
                connection, failed = server.connect(), failed + 1
        return failed

    with ExitStack() as stack:
        run = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        shutil.copytree(run_for(pair, out), run)
        server = stack.enter_context(started("acclimate", "serve", run, "--monitor-every", every))
        clients = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        for step in range(1, STEPS + 1):
            began, failed = time.monotonic(), sum(clients.map(client, range(CLIENTS)))
            rate = requests / STEPS / (time.monotonic() - began)
            monitored = json.loads(server.get("/status"))["monitoring"]["batches"]
            yield [
                f"{step * requests // STEPS:,}",
                failed,
                round(rate),
                monitored,
                server.megabytes(),
            ]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", choices=("speed", "load"))
    arguments.add_argument("--requests", type=int, default=100_000, help="of the load test")
    arguments.add_argument("--monitor-every", type=int, default=10_000, help="in the load test")
    options = arguments.parse_args()
    named = {pair.name: pair for pair in pairs(options.data, "business")}
    chosen, out = [named[name] for name in PAIRS], options.out / "serving"
    if options.only != "load":
        titles = ["Table", "Server", "One row: median ms", "95th percentile ms", "CPU ms"]
        titles += ["1,000 rows: rows a second", "CPU ms", "Labels equal to `predict`'s, %"]
        rows = [row for pair in chosen for row in side_by_side(pair, out)]
        method = (
            "`python benchmarks/serving.py DATA --only speed`. acclimate serves its default run. "
            "The peer is `mlflow models serve` on an ordinal encoder and LightGBM with its "
            "defaults, saved with and without a signature. Each has one worker and gets the same "
            f"`dataframe_split` requests from one client, in turns: {ROUNDS * SINGLE_ROWS} single "
            f"rows and {ROUNDS * BATCHES} batches. CPU time leaves out other work on the "
            "machine."
        )
        save("serving", "Serving", method, [Table("Beside MLflow", titles, rows)])
    if options.only != "speed":
        titles = ["Requests so far", "Failed", "Requests a second", "Batches monitored", "MB"]
        rows = list(under_load(chosen[0], out, options.requests, options.monitor_every))
        method = (
            f"`python benchmarks/serving.py DATA --only load`. {CLIENTS} clients send single rows "
            f"of the heart table to one worker, with `--monitor-every {options.monitor_every}`. "
            "Memory is that of the server and its monitoring process together. The clients "
            "shared the machine."
        )
        save("serving-load", "Serving under load", method, [Table("Under load", titles, rows)])


if __name__ == "__main__":
    main()
