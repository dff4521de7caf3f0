"""What commands print on stdout."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from acclimate.report.steps import Step
    from acclimate.store.summary import DataFault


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


def print_steps(steps: Sequence["Step"]) -> None:
    if steps:
        print("Next:")
    for step in steps:
        print(f"  {step.purpose}:\n    {step.command}")


def print_faults(faults: Sequence["DataFault"]) -> None:
    from acclimate.data.faults import described

    if faults:
        print("\n  - ".join(["\nThe target looks broken:", *described(faults)]))


def print_closing_summary(folder: Path) -> None:
    from acclimate.report.headline import wording_of
    from acclimate.report.steps import labelling_steps, using_steps
    from acclimate.store.run import Run

    if os.environ.get("RANK", "0") != "0":
        return
    run = Run(folder)
    summary = run.summary()
    has_target = summary.counts.target > 0
    top = wording_of(summary).headline(run, summary)
    lines = [*map(str, top.figures), *top.notes]
    if has_target:
        lines = [
            f"Verdict: {summary.verdict}",
            *(f"  - {reason}" for reason in summary.reasons),
            *filter(None, [top.settles, top.choice]),
            *lines,
            summary.assumptions,
        ]
    answer = "a label" if summary.classes else "a number and its interval"
    lines += [
        *(summary.notices or ()),
        "",
        f"Wrote {folder}:",
        *[f"  predictions.csv  {answer} for every target item"] * has_target,
        "  report.html      the results, to open in a browser",
        *["  recipe.toml      the settings, which reproduce the run"] * (not summary.update),
        "  models/          the trained weights",
    ]
    print_faults(summary.data_faults)
    print("\n" + "\n".join(lines))
    print_steps([*labelling_steps(run, summary), *using_steps(run)])
