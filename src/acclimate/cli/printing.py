"""What commands print on stdout."""

import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for place, header in enumerate(headers):
        table.add_column(Text(header), justify="left" if place < text_columns else "right")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))  # As Text, names are never markup.
    console = Console()
    Console(width=None if console.is_terminal else 200).print(table)


def print_closing_summary(folder: Path, summary: dict[str, Any]) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    low, high = summary["estimated_interval"]
    accuracy = f"{summary['estimated_accuracy']:.0%} ({low:.0%} to {high:.0%})"
    run, has_target = shlex.quote(str(folder)), summary["counts"]["target"] > 0
    lines = [f"Accuracy on held-out labelled data: {accuracy}"]
    if has_target:
        delivered = "adapted" if summary["delivered"] == "adapted" else "source-only"
        lines = [
            f"Verdict: {summary['verdict']}",
            *(f"  - {reason}" for reason in summary["reasons"]),
            f"Delivering the {delivered} model. Estimated target accuracy: {accuracy}",
            summary["assumptions"],
        ]
    lines += [
        "",
        f"Wrote {folder}:",
        *["  predictions.csv  a label for every target item"] * has_target,
        "  report.html      the results, to open in a browser",
        "  recipe.toml      the settings, which reproduce the run",
        "  models/          the trained weights",
        "Next:",
        *[f"  acclimate audit {run} --size 50"] * has_target,
        f"  acclimate predict {run} NEW_DATA --out predictions.csv",
        f"  acclimate evaluate {run} LABELLED_DATA",
        f"  acclimate export {run} --out model.onnx",
    ]
    print("\n" + "\n".join(lines))
