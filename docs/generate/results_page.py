"""The results page: the text of results.md, with the tables that the benchmarks saved.

Each `{{ NAME }}` there stands for the next table of benchmarks/results/NAME.json. The words are
kept apart from the figures, so that they can be improved without measuring again.
"""

import json
import re
from pathlib import Path

from markup import plain, table

TEXT = Path(__file__).with_name("results.md")
RESULTS = Path(__file__).resolve().parents[2] / "benchmarks" / "results"
PLACE = re.compile(r"\{\{ (\S+) \}\}")


def cell(value):
    return f"{value:.1f}" if isinstance(value, float) else "" if value is None else str(value)


def next_table(result):
    """Take it from `result`. The last one is followed by where they were all measured."""
    one = result["tables"].pop(0)
    if one["caption"]:
        yield f"**{plain(one['caption'])}**"
    yield table(one["columns"], [map(cell, row) for row in one["rows"]])
    if not result["tables"]:
        yield "*Measured by `{benchmark}` at commit {commit} on {machine}.*".format(**result)


def blocks():
    text = TEXT.read_text("utf-8").strip()
    results = {file.stem: json.loads(file.read_text("utf-8")) for file in RESULTS.glob("*.json")}
    places = PLACE.findall(text)
    for name in {*results, *places}:
        saved = len(results[name]["tables"]) if name in results else 0
        if saved != places.count(name):
            raise SystemExit(f"{name} saved {saved} tables, but {TEXT} has {places.count(name)}.")
    yield PLACE.sub(lambda found: "\n\n".join(next_table(results[found[1]])), text)
