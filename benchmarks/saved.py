"""What a benchmark measured, kept in results/ for the results page."""

import json
import os
import platform
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
DOCS = RESULTS.parents[1] / "docs"


@dataclass(frozen=True)
class Table:
    caption: str
    columns: list[str]
    rows: list[list]
    """Floats are shown with one decimal; write any other form as text."""


def machine():
    """Cloud processors of very different speed share one name, and bfloat16 tells them apart."""
    file = Path("/proc/cpuinfo")
    facts = file.read_text() if file.exists() else ""
    name = found[1] if (found := re.search(r"model name\s*: (.*)", facts)) else platform.processor()
    return f"{name}{' with bfloat16' * ('bf16' in facts)}, {os.cpu_count()} cores"


def git(*arguments):
    """What git prints, or None if that is nothing, as outside a clone."""
    command = ["git", "-C", RESULTS.parents[1], *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None


def source():
    """The hash of src/, which later commits to other folders keep. None if it has been edited."""
    is_edited = git("status", "--porcelain", "src")
    return None if is_edited else git("rev-parse", "--short=10", "HEAD:src")


def up_to_date():
    """The benchmarks that have results, all of which were measured on this source."""
    results, now = [json.loads(file.read_text()) for file in RESULTS.glob("*.json")], source()
    stale = {one["benchmark"] for one in results if not now or one.get("source") != now}
    return {one["benchmark"] for one in results} - stale


def cell(value):
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def gain(mean, interval):
    """From the text of a study's gains.csv, where a sign may follow a spreadsheet's apostrophe."""
    mean, (low, high) = mean.lstrip("'"), map(float, interval.lstrip("'").split(" to "))
    return f"{f'**{mean}**' if low * high > 0 else mean} ({low:.1f}, {high:.1f})"


def with_mean(caption, columns, rows):
    """A row is a pair's name, then its scores."""
    means = [sum(scores) / len(rows) for scores in list(zip(*rows, strict=True))[1:]]
    return Table(caption, columns, [*rows, ["**Mean**", *map(float, means)]])


def markdown(table):
    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in rows]
    return "\n".join([table.caption, "", *lines])


def save(name, tables, keep=True):
    """The method stands in docs/generate/results.md, which shows the tables in this order.

    Without `keep`, as for a trial with other settings, the tables are only printed.
    """
    print(*map(markdown, tables), sep="\n\n")
    if not keep:
        return
    content = {"format_version": 1, "machine": machine()}
    content |= {"benchmark": Path(sys.argv[0]).stem, "source": source()}
    content["commit"] = git("rev-parse", "--short=7", "HEAD")
    content["tables"] = [asdict(table) for table in tables]
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
