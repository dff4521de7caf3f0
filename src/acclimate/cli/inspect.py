"""Commands that look at data or at a run's claims: check and audit."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from acclimate.cli import options
from acclimate.cli.printing import print_table

DUPLICATES = {
    "source": "within the source",
    "conflicting": "of those, with different labels",
    "target": "within the target",
    "across": "target items also in the source",
}


def _separability(accuracy: float | None) -> str:
    if accuracy is None:
        return "There are too few items to compare the domains."
    meaning = (
        "They look alike, so expect little from adapting."
        if accuracy < 0.6
        else "They differ somewhat."
        if accuracy < 0.85
        else "They clearly differ, so adapting is worth trying."
    )
    return (
        f"Source and target can be told apart {accuracy:.0%} of the time (chance is 50%). {meaning}"
    )


def _print_findings(findings: dict[str, Any]) -> None:
    counts = findings["counts"]
    print(f"Source: {counts['source']:,} items. Target: {counts['target']:,} items.\n")
    rows = [
        (name, n, f"{n / max(1, counts['source']):.0%}") for name, n in findings["classes"].items()
    ]
    print_table(["Class", "Items", "Share"], rows)
    print(f"\nUnreadable files: {sum(map(len, findings['unreadable'].values()))}")
    for side, files in findings["unreadable"].items():
        for name, reason in files.items():
            print(f"  {side}: {name} ({reason})")
    print("Duplicates:")
    for key, place in DUPLICATES.items():
        print(f"  {place}: {findings['duplicates'][key]['count']}")
        for first, second in findings["duplicates"][key]["examples"]:
            print(f"    {first} = {second}")
    print(f"\n{_separability(findings['separability'])}\n")
    print("\n".join(findings["plan"]))


def check(
    source: options.Source,
    target: options.Target,
    minutes: options.Minutes = None,
    label_column: options.LabelColumn = "label",
    as_json: options.Json = False,
) -> None:
    """Look the data over, and say what adapt would do with it. Trains nothing."""
    from acclimate import api

    findings = api.check(source, target, minutes=minutes, label_column=label_column)
    if as_json:
        print(json.dumps(findings))
    else:
        _print_findings(findings)


def audit(
    run: options.RunFolder,
    size: Annotated[
        int | None, typer.Option(help="Draw this many items to label; 50 by default.")
    ] = None,
    labels: Annotated[Path | None, typer.Option(help="Score the filled-in audit.csv.")] = None,
    as_json: options.Json = False,
) -> None:
    """Measure the gain and the accuracy by labelling a few dozen target items."""
    from acclimate import api

    result = api.audit(run, size=size, labels=labels)
    if as_json:
        print(json.dumps(result))
    elif labels:
        low, high = result["accuracy_interval"]
        print("\n  - ".join([f"Verdict: {result['verdict']}", *result["reasons"]]))
        print(f"Accuracy: {result['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%})")
        print(f"Updated {run / 'summary.json'} and {run / 'report.html'}.")
    else:
        print(f"Drew {result['size']} items. Fill in the label column of {result['sheet']}")
        if result["page"]:
            print(f"or open {result['page']} to label them by click or key and save the same file.")
        print(f"Then: {shlex.join(['acclimate', 'audit', str(run), '--labels', result['sheet']])}")
