"""`acclimate serve` beside `mlflow models serve` on a plain LightGBM pipeline, and under load.

Both servers are started here, on 127.0.0.1. Memory is read from /proc.
"""

import asyncio
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import numpy as np
import pandas as pd
from saved import Table, git, save
from suites import acclimate, is_standard, pairs, parser

PAIRS = ("heart-cleveland-hungary", "adult-college-degree", "readmission-emergency-referral")
ROUNDS, SINGLE_ROWS, BATCHES, BATCH_ROWS = 10, 30, 2, 1000
CLIENTS, STEPS = 16, 10
LONGEST_WAIT_SECONDS = 120
RELEASE = "61b32e5"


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

    def megabytes(self):
        return sum(int(one[21]) for one in self._facts()) * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextmanager
def started(*arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *map(str, arguments), "--host", "127.0.0.1", f"--port={port}"]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, start_new_session=True, env=os.environ | environment
        )
        server, deadline = Server(process, port), time.monotonic() + LONGEST_WAIT_SECONDS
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
    """Each server's seconds for every request.

    They take turns, so that whatever else the machine does falls on all alike.
    """
    seconds = {name: [] for name in servers}
    for server in servers.values():
        timed(server, rounds[0])
    for bodies in rounds:
        for name, server in servers.items():
            seconds[name] += timed(server, bodies)
    return seconds


async def _client(port, requests, count, seconds):
    """Send requests one after another, and return how many failed.

    http.client would take more of the shared cores than the server does.
    """
    (reader, writer), failed = await asyncio.open_connection("127.0.0.1", port), 0
    end = time.monotonic() + seconds
    while count[0] > 0 and time.monotonic() < end:
        count[0] -= 1
        writer.write(requests[count[0] % len(requests)])
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
        failed += head.split()[1] != b"200"
    writer.close()
    return failed


def crowd(server, bodies, most=10**9, seconds=float("inf")):
    """The requests a second that all the clients get answered, and how many failed."""
    head = b"POST /invocations HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    requests = [head + b"Content-Length: %d\r\n\r\n" % len(body) + body for body in bodies]
    left, began = [most], time.monotonic()

    async def everyone():
        return await asyncio.gather(
            *(_client(server.port, requests, left, seconds) for _ in range(CLIENTS))
        )

    failed = sum(asyncio.run(everyone()))
    return (most - left[0]) / (time.monotonic() - began), failed


def crowded(servers, bodies):
    """Each server's median requests a second, over three turns."""
    turns = [
        {name: crowd(one, bodies, seconds=2) for name, one in servers.items()} for _ in range(3)
    ]
    assert not any(failed for turn in turns for _, failed in turn.values())
    return {name: np.median([turn[name][0] for turn in turns]) for name in servers}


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


def released_source(folder):
    """Unpack the release from the clone's history, and return the environment that runs it."""
    if not git("rev-parse", "--quiet", "--verify", f"{RELEASE}^{{commit}}"):
        raise SystemExit(f"This clone lacks commit {RELEASE}. Run git fetch --unshallow first.")
    folder.mkdir(parents=True, exist_ok=True)
    git("archive", "--output", archive := folder / "release.tar", RELEASE, "src")
    shutil.unpack_archive(archive, folder, filter="data")
    return {"PYTHONPATH": str(folder / "src")}


def side_by_side(pair, out, old_code):
    run, rows = run_for(pair, out), read_rows(pair.target).drop(columns="label")

    def rounds(requests, size):
        drawn = (rows.sample(size, replace=True, random_state=n) for n in range(ROUNDS * requests))
        bodies = list(map(request_for, drawn))
        return [bodies[start::ROUNDS] for start in range(ROUNDS)]

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = {"acclimate": stack.enter_context(started("acclimate", "serve", run))}
        old = scratch / "released"
        acclimate("adapt", pair.source, pair.target, "--out", old, environment=old_code)
        servers[f"acclimate at {RELEASE}"] = stack.enter_context(
            started("acclimate", "serve", old, **old_code)
        )
        for name, has_signature in (("MLflow", True), ("MLflow, no signature", False)):
            save_peer(read_rows(pair.source), folder := scratch / str(has_signature), has_signature)
            command = "mlflow", "models", "serve", "-m", folder, "--env-manager", "local"
            servers[name] = stack.enter_context(started(*command))
        singles = in_turn(servers, rounds(SINGLE_ROWS, 1))
        batches = in_turn(servers, rounds(BATCHES, BATCH_ROWS))
        rates = crowded(
            servers, [request_for(rows[n : n + 1]) for n in range(min(len(rows), 1000))]
        )
        same = agreement(servers["acclimate"], run, pair, scratch)
    for name in servers:
        seconds, batch_seconds = singles[name], batches[name]
        yield [
            f"{pair.family}, {rows.shape[1]} columns",
            name,
            *(1000 * np.quantile(seconds, [0.5, 0.95])).tolist(),
            f"{rates[name]:,.0f}",
            "" if name == "acclimate" else f"{rates['acclimate'] / rates[name]:.1f} x",
            f"{BATCH_ROWS / np.median(batch_seconds):,.0f}",
            same if name == "acclimate" else "",
        ]


def caught_up(server, sent):
    """Wait until no full batch is left, and return the number that were monitored."""
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        state = json.loads(server.get("/status"))["monitoring"]
        time.sleep(1)  # The memory of a batch is freed just after its status is written.
        if sent - state["skipped"] < (state["batches"] + 1) * state["every"]:
            return state["batches"]
    raise SystemExit(f"Monitoring did not catch up: {state}")


def under_load(pair, out, requests, every):
    rows = read_rows(pair.target).drop(columns="label")
    bodies = [request_for(rows[n : n + 1]) for n in range(len(rows))]

    with ExitStack() as stack:
        run = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        shutil.copytree(run_for(pair, out), run)
        plain = stack.enter_context(started("acclimate", "serve", run))
        watched = stack.enter_context(started("acclimate", "serve", run, "--monitor-every", every))
        step = requests // STEPS
        for sent in range(step, requests + 1, step):
            rates, failed = zip(
                *(crowd(one, bodies, step) for one in (plain, watched)), strict=True
            )
            busy, batches = watched.megabytes(), caught_up(watched, sent)
            alone = round(rates[0]), plain.megabytes()
            monitoring = round(rates[1]), batches, busy, watched.megabytes()
            yield [f"{sent:,}", sum(failed), *alone, *monitoring]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--requests", type=int, default=400_000, help="of the load test")
    arguments.add_argument("--monitor-every", type=int, default=10_000, help="in the load test")
    options = arguments.parse_args()
    named = {pair.name: pair for pair in pairs(options.data, "business")}
    chosen, out = [named[name] for name in PAIRS], options.out / "serving"
    keep, old_code = is_standard(arguments, options), released_source(out.resolve() / RELEASE)

    titles = ["Table", "Server", "One row: median ms", "95th percentile ms"]
    titles += [f"{CLIENTS} clients: requests a second", "acclimate's rate, as a multiple of this"]
    titles += ["1,000 rows: rows a second", "Labels equal to `predict`'s, %"]
    rows = [row for pair in chosen for row in side_by_side(pair, out, old_code)]
    save("serving", [Table("Beside MLflow", titles, rows)], keep)

    titles = ["Requests so far", "Failed", "Requests a second", "MB"]
    titles += [
        "With monitoring: requests a second",
        "Batches checked",
        "MB while busy",
        "MB at rest",
    ]
    rows = list(under_load(chosen[0], out, options.requests, options.monitor_every))
    save("serving-load", [Table("Under load", titles, rows)], keep)


if __name__ == "__main__":
    main()
