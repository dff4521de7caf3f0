"""The GPU tests and throughput on generated data, offline, with the results in one JSON file.

The file is rewritten after every result. The work is done in other processes, so a crash, a hang
or a broken CUDA context costs one entry, and a new process goes on with the next.
"""

import argparse
import json
import multiprocessing
import os
import platform
import sys
import tempfile
import time
import traceback
from collections import Counter
from datetime import UTC, datetime
from importlib.metadata import distributions
from pathlib import Path

FORMAT_VERSION = 1
TESTS = Path(__file__).resolve().parents[1] / "tests"
LIBRARIES = (
    "acclimate", "lightgbm", "numpy", "onnx", "onnxruntime", "onnxscript", "scikit-learn", "timm",
    "torch", "torchvision", "transformers", "triton",
)  # fmt: skip
TESTS_SHARE_OF_TIME = 0.6
LONGEST_SHARE_OF_TIME = 0.25
"""That one entry may take."""
ERROR_CHARACTERS = 6000
NOT_RUN = {"outcome": "not run"}


class Reporter:
    """A worker's messages to the process that writes the file."""

    def __init__(self, pipe, pattern, done):
        self.pipe, self.pattern, self.done = pipe, pattern, done

    def describe_device(self):
        import torch

        from acclimate.models.networks import hardware

        self.device = device = hardware.pick_device()
        facts = {"type": device.type, "cpu_cores": os.cpu_count(), "platform": platform.platform()}
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            facts |= {
                "name": properties.name,
                "count": torch.cuda.device_count(),
                "memory_gb": round(properties.total_memory / 1e9, 1),
                "capability": f"{properties.major}.{properties.minor}",
                "bfloat16": torch.cuda.is_bf16_supported(including_emulation=False),
                "cuda": torch.version.cuda,
                "cudnn": torch.backends.cudnn.version(),
            }
        self.pipe.send(("device", facts))

    def plan(self, names):
        """Those still to run."""
        names = [name for name in names if self.pattern in name and name not in self.done]
        self.pipe.send(("planned", names))
        return names

    def begin(self, name):
        self.pipe.send(("began", name))

    def end(self, result):
        from acclimate.models.networks import hardware

        self.pipe.send(("ended", result))
        try:
            hardware.wait_for(self.device)
        except RuntimeError:
            os._exit(1)  # After some errors CUDA refuses everything else in the process.


class PytestPlugin:
    def __init__(self, reporter):
        self.reporter, self.errors = reporter, []

    def pytest_collectreport(self, report):
        if report.failed:
            self.errors.append(report.longreprtext)

    def pytest_collection_finish(self, session):
        wanted = self.reporter.plan([item.name for item in session.items])
        session.items[:] = [item for item in session.items if item.name in wanted]

    def pytest_runtest_logstart(self, nodeid):
        self.result = {"outcome": "passed"}
        self.reporter.begin(nodeid.partition("::")[2])

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.result = {"outcome": "failed", "error": report.longreprtext[-ERROR_CHARACTERS:]}
        elif report.skipped:
            self.result = {"outcome": "skipped", "reason": report.longrepr[2]}

    def pytest_runtest_logfinish(self):
        self.reporter.end(self.result)


def run_tests(reporter, options, scratch):
    import pytest

    plugin = PytestPlugin(reporter)
    arguments = ["-p", "no:cacheprovider", "--tb=short", f"--basetemp={scratch / 'tests'}"]
    status = pytest.main([*arguments, str(TESTS / "training" / "test_gpu.py")], [plugin])
    if status.name not in ("OK", "TESTS_FAILED", "NO_TESTS_COLLECTED"):
        raise RuntimeError("\n".join([f"pytest ended with {status!r}.", *plugin.errors]))


def run_throughput(reporter, options, scratch):
    sys.path.insert(0, str(TESTS))
    from gpu_throughput import Bench

    bench = Bench(Path(tempfile.mkdtemp(dir=scratch)), options.small)
    cases = bench.cases()
    for name in reporter.plan(cases):
        reporter.begin(name)
        try:
            result = {"outcome": "passed"} | bench.measure(cases[name])
        except Exception:
            result = {"outcome": "failed", "error": traceback.format_exc()[-ERROR_CHARACTERS:]}
        reporter.end(result)


PARTS = {"tests": run_tests, "throughput": run_throughput}


def work(part, reporter, options, scratch):
    with open(os.devnull, "w") as sys.stdout:  # pytest's own report would repeat the file.
        try:
            reporter.describe_device()
            PARTS[part](reporter, options, scratch)
            reporter.pipe.send(("finished", None))
        except Exception:
            reporter.pipe.send(("broken", traceback.format_exc()[-ERROR_CHARACTERS:]))


class Results:
    def __init__(self, options):
        self.options, self.began = options, time.monotonic()
        installed = {found.name.lower(): found.version for found in distributions()}
        self.content = {
            "format_version": FORMAT_VERSION,
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "finished": False,
            "sizes": "small" if options.small else "full",
            "device": None,
            "versions": {"python": platform.python_version()}
            | {name: installed.get(name) for name in LIBRARIES},
            "errors": [],
            **{part: {} for part in PARTS},
        }
        self.save()

    def save(self):
        self.content["seconds"] = round(time.monotonic() - self.began, 1)
        self.content["counts"] = {
            part: Counter(entry["outcome"] for entry in self.content[part].values())
            for part in PARTS
        }
        partial = self.options.out.with_name(f"{self.options.out.name}.partial")
        partial.write_text(json.dumps(self.content, indent=1) + "\n")
        partial.replace(self.options.out)

    def record(self, part, name, result, began):
        self.content[part][name] = result | {"seconds": round(time.monotonic() - began, 1)}
        figure = f": {result['per_second']:,} {result['unit']}/s" if "unit" in result else ""
        print(f"{result['outcome']:9} {name}{figure}", flush=True)

    def error(self, part, text):
        self.content["errors"].append({"part": part, "error": text})
        print(f"The {part} stopped: {text.splitlines()[-1]}", flush=True)

    def follow(self, part, pipe, deadline):
        """Record one worker's messages until it ends. True if another could get further."""
        entries, current, began, advanced = self.content[part], None, 0, False
        patience = LONGEST_SHARE_OF_TIME * 60 * self.options.minutes
        while (left := deadline - time.monotonic()) > 0 and pipe.poll(min(left, patience)):
            try:
                kind, value = pipe.recv()
            except EOFError:
                ending = "crashed"
                break
            if kind == "device":
                self.content["device"] = value
            elif kind == "planned":
                entries |= dict.fromkeys(value, NOT_RUN)
            elif kind == "began":
                current, began, advanced = value, time.monotonic(), True
            elif kind == "ended":
                self.record(part, current, value, began)
                current = None
            else:
                if kind == "broken":
                    self.error(part, value)
                return False
            self.save()
        else:
            ending = "timed out"
        if current:
            self.record(part, current, {"outcome": ending}, began)
        elif not advanced:
            self.error(part, f"The process {ending} before its first entry.")
        return advanced and NOT_RUN in entries.values()

    def run(self, part, deadline, scratch):
        context, goes_on = multiprocessing.get_context("spawn"), True
        while goes_on and time.monotonic() < deadline:
            done = [name for name, entry in self.content[part].items() if entry != NOT_RUN]
            ours, theirs = context.Pipe(duplex=False)
            reporter = Reporter(theirs, self.options.match, done)
            worker = context.Process(target=work, args=(part, reporter, self.options, scratch))
            worker.start()
            theirs.close()
            try:
                goes_on = self.follow(part, ours, deadline)
            finally:
                worker.kill()
                worker.join()
                self.save()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--device", choices=["cuda", "mps", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny sizes, as always on the CPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this long")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--match", default="", help="only entries whose name holds this")
    options = parser.parse_args()
    options.small |= options.device == "cpu"
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results, parts = Results(options), [options.only] if options.only else list(PARTS)
    with tempfile.TemporaryDirectory(prefix="acclimate-") as scratch:
        os.environ |= dict.fromkeys(("ACCLIMATE_DEVICE", "ACCLIMATE_TEST_DEVICE"), options.device)
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        for part in parts:
            share = 1 if part == parts[-1] else TESTS_SHARE_OF_TIME
            results.run(part, results.began + share * 60 * options.minutes, Path(scratch))
    content = results.content
    content["finished"] = True
    results.save()
    print(f"{json.dumps(content['counts'])} in {content['seconds']:.0f} s. See {options.out}.")
    outcomes = {outcome for counts in content["counts"].values() for outcome in counts}
    sys.exit(bool(content["errors"] or not outcomes or outcomes - {"passed", "skipped"}))


if __name__ == "__main__":
    main()
