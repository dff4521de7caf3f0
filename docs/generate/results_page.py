"""The results page, from what the benchmarks saved."""

import json
from pathlib import Path

from markup import plain, table

RESULTS = Path(__file__).resolve().parents[2] / "benchmarks" / "results"
INTRODUCTION = """\
Every measured figure of acclimate stands here, with its method and machine. To measure one again, \
give the benchmark's name to `python benchmarks run NAME DATA`; `benchmarks/README.md` says how to \
get the data. The machines share a name but differ up to threefold in speed, so compare times only \
within one section.

Unless a section says otherwise, accuracies are in percent, gains in points, and figures from one \
seed. No run sees a target label, but **the defaults were developed on these same data**, so \
expect smaller gains on yours. The figures marked *sets left out* allow for part of that."""
PARTS = {
    "Accuracy": [
        "adapting",
        "class_names",
        "tuning",
        "networks",
        "sites",
        "regression",
        "digits",
        "restyled_digits",
    ],
    "Trust": ["verdict", "labels", "labelling_page", "monitor", "data_faults", "decisions"],
    "The papers": [
        "baselines",
        "deep_peers",
        "comparisons",
        "pretraining",
        "robust",
        "transfer",
        "theory",
    ],
    "Speed and limits": [
        "timings",
        "embedding",
        "views",
        "speed",
        "scale",
        "plan_times",
        "serving",
        "serving-load",
        "limits",
        "kills",
        "first_call",
    ],
}
"""The order of the page. Results that are not named here come last."""


def cell(value):
    return f"{value:.1f}" if isinstance(value, float) else "" if value is None else str(value)


def section(result):
    yield f"### {result['title']}"
    yield result["method"]  # Markdown already.
    for one in result["tables"]:
        yield plain(one["caption"])
        yield table(one["columns"], [map(cell, row) for row in one["rows"]])
    benchmark, commit = result.get("benchmark"), result.get("commit")
    facts = [benchmark and f"by `{benchmark}`", commit and f"at commit {commit}"]
    yield f"*{' '.join(['Measured', *filter(None, facts)])} on {result['machine']}.*"


def blocks():
    files = sorted(RESULTS.glob("*.json"))
    results = {file.stem: json.loads(file.read_text("utf-8")) for file in files}
    listed = {name for names in PARTS.values() for name in names}
    yield "# Results"
    yield INTRODUCTION
    for part, names in (PARTS | {"Other": [n for n in results if n not in listed]}).items():
        if found := [results[name] for name in names if name in results]:
            yield f"## {part}"
            for result in found:
                yield from section(result)
