"""Commands that look at data or at a run's claims: check and audit."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from acclimate.cli import options
from acclimate.cli.printing import print_closing_summary, print_faults, print_steps, print_table
from acclimate.console import amount, command

# Commands that look at data or at a run's claims: check and audit.

MOST_COLUMNS = 50
DUPLICATES = {
    "source": "within the source",
    "conflicting": "of those, with different labels",
    "between_groups": "of those, in another group",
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


def _print_roles(roles: dict[str, str]) -> None:
    """Of a wide table, the columns with the usual role are only counted."""
    rows = list(roles.items())
    usual, count = Counter(roles.values()).most_common(1)[0]
    if count > MOST_COLUMNS:
        rows = [*(row for row in rows if row[1] != usual), (f"(the other {count:,})", usual)]
    print()
    print_table(["Column", "Role"], rows, text_columns=2)
    print("To change a role, use --id-column, --drop, --categorical or --text-column.")


def _print_findings(findings: dict[str, Any]) -> None:
    from acclimate.store.summary import DataFault

    counts = findings["counts"]
    print(f"Source: {counts['source']:,} items. Target: {counts['target']:,} items.\n")
    rows = [
        (name, n, f"{n / max(1, counts['source']):.0%}") for name, n in findings["classes"].items()
    ]
    if spread := findings.get("labels"):
        headers = [key.replace("_", " ").capitalize() for key in spread]
        print_table(["", *headers], [["The label", *map(amount, spread.values())]])
    else:
        print_table(["Class", "Items", "Share"], rows)
    if findings["columns"]:
        _print_roles(findings["columns"])
    print(f"\nUnusable items: {sum(map(len, findings['unreadable'].values()))}")
    for side, files in findings["unreadable"].items():
        for name, reason in files.items():
            print(f"  {side}: {name} ({reason})")
    if columns := findings["group_like_columns"]:
        print(f"Columns that look like a group, for --group-column: {', '.join(columns)}")
    print("Duplicates:")
    for key, place in DUPLICATES.items():
        print(f"  {place}: {findings['duplicates'][key]['count']}")
        for first, second in findings["duplicates"][key]["examples"]:
            print(f"    {first} = {second}")
    if faults := findings["data_faults"]:
        print_faults([DataFault(**fault) for fault in faults])
    else:
        print(f"\n{_separability(findings['separability'])}")
    print("", *findings["plan"], sep="\n")


@options.reads_inputs
def check(
    source: options.Source,
    target: options.Target,
    minutes: options.Minutes = None,
    *,
    reading: options.Reading,
    as_json: options.Json = False,
) -> None:
    """Look the data over, and say what adapt would do with it. Trains nothing."""
    from acclimate import api

    findings = api.check(
        source,
        target,
        minutes=minutes,
        **reading,
    )
    if as_json:
        print(json.dumps(findings))
    else:
        _print_findings(findings)


def _print_sample(run: Path, result: dict[str, Any]) -> None:
    sheet, done = Path(result["sheet"]), result["size"] - result["remaining"]
    left = f" {done} have a label already, so {result['remaining']} are left to do." if done else ""
    print(f"Drew {result['size']} items.{left}")
    if (positives := result["expected_positives"]) is not None:
        print(
            f"By the models' scores, about {positives:.0f} of the sample are of the positive class."
        )
    if "tasks" in result:
        print(f"In Label Studio, paste {result['config']} as a project's labelling interface,")
        print(f"import {result['tasks']}, and give the project's JSON export to --labels.")
    if result["page"]:
        print(f"To label them by click or key, open {result['page']}, which says how to go on.")
    print(f"{'Or fill' if result['page'] else 'Fill'} in the label column of {sheet}, then:")
    print(f"    {command('audit', run, '--labels', sheet)}")


def _print_measurement(folder: Path, result: dict[str, Any]) -> None:
    from acclimate.report.headline import wording_of
    from acclimate.report.steps import labelling_steps
    from acclimate.store.run import Run

    run = Run(folder)
    summary = run.summary()
    if not (result["labelled"] and (audit := summary.audit)):
        print("These labels were picked to teach, not at random, so they measure nothing.")
    elif audit.too_few:
        print(*audit.reasons)
    else:
        print("\n  - ".join([f"Verdict: {audit.verdict}", *audit.reasons]))
        print(*wording_of(summary).audit_lines(summary, audit), sep="\n")
        print(f"Saved in {run / 'summary.json'}. The run's report is {run / 'report.html'}.")
    print(f"Labels stored in the run: {result['stored']}.")
    print_steps(labelling_steps(run, summary))


def audit(
    run: options.RunFolder,
    size: Annotated[
        int | None,
        typer.Option(help="Draw this many items to label, counting earlier ones; 50 at first."),
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(help="Store and score a filled-in sheet, or Label Studio's export."),
    ] = None,
    teach: Annotated[
        bool,
        typer.Option(
            "--teach", help="Put further items of the sample on a second sheet, teach.csv."
        ),
    ] = False,
    format: Annotated[
        str, typer.Option(help="csv, or label-studio to write its tasks and config as well.")
    ] = "csv",
    as_json: options.Json = False,
) -> None:
    """Measure the gain and the accuracy by labelling a few dozen target items."""
    from acclimate import api

    result = api.audit(run, size=size, labels=labels, teach=teach, format=format)
    if as_json:
        print(json.dumps(result))
    elif labels:
        _print_measurement(run, result)
    else:
        _print_sample(run, result)


# Commands for a run's later life: update and monitor.

ROWS_PRINTED = 8


def update(
    run: options.RunFolder,
    out: Annotated[Path, typer.Option(help="The new run's folder. The old run is left as it is.")],
    labels: Annotated[
        Path | None,
        typer.Option(help="id,label for items of RUN's target, besides the labels it has stored."),
    ] = None,
    target: Annotated[Path | None, typer.Option(help="New unlabelled data to adapt to.")] = None,
    source: Annotated[
        Path | None, typer.Option(help="Labelled data, in place of the sample that RUN stored.")
    ] = None,
    baseline_predictions: Annotated[
        Path | None, typer.Option(help="Your own model's id,label for --target.")
    ] = None,
) -> None:
    """Make a new run that learns from your labels, adapts to a new target, or both."""
    options.start_engine()
    from acclimate import api

    api.update(
        run,
        out,
        labels=labels,
        target=target,
        source=source,
        baseline_predictions=baseline_predictions,
    )
    print_closing_summary(out)


def _print_changes(result: dict[str, Any]) -> None:
    shares = list(result["class_shares"].items())
    if len(shares) > ROWS_PRINTED:
        shares.sort(key=lambda one: -one[1])
    print()
    print_table(
        ["Predicted", "Before", "In the batch"],
        [(k, f"{result['usual_shares'][k]:.0%}", f"{v:.0%}") for k, v in shares[:ROWS_PRINTED]],
    )
    if len(shares) > ROWS_PRINTED:
        print(f"These are the commonest {ROWS_PRINTED} of {len(shares):,} classes.")
    if columns := result["moved_columns"][:ROWS_PRINTED]:
        print()
        print_table(
            ["Column", "Before", "In the batch", "Shift"],
            [(c["name"], c["before"], c["after"], f"{c['distance']:.0%}") for c in columns],
            text_columns=3,
        )
        print("Numbers are given as the median, and the range of the middle half.")
    elif clusters := result["moved_clusters"]:
        print()
        print_table(
            ["Cluster, mostly", "Typical ids", "Before", "In the batch"],
            [
                (c["label"], ", ".join(c["examples"]), f"{c['before']:.0%}", f"{c['after']:.0%}")
                for c in clusters
            ],
            text_columns=2,
        )


def monitor(
    run: options.RunFolder,
    batch: Annotated[
        Path, typer.Argument(help="New data that the model is used on. Its labels, if any, count.")
    ],
    name: Annotated[
        str | None, typer.Option(help="The batch's name in the history; its file's by default.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(help="id,label for items of BATCH, such as its filled-in sheet.")
    ] = None,
    tolerance: Annotated[
        float,
        typer.Option(help="The loss that counts as harm: 0.05 is 5 points, or 5% more error."),
    ] = 0.05,
    baseline_predictions: Annotated[
        Path | None, typer.Option(help="Your own model's id,label for BATCH, to compare with.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check a new batch for shift and, with a few labels, for harm."""
    options.start_engine()
    from acclimate import api
    from acclimate.report.headline import metric_title, wording_of
    from acclimate.report.steps import monitoring_steps
    from acclimate.store.run import Run

    result = api.monitor(
        run,
        batch,
        name=name,
        labels=labels,
        tolerance=tolerance,
        baseline_predictions=baseline_predictions,
    )
    if as_json:
        print(json.dumps(result))
        return
    print("\n  - ".join([f"Status: {result['status']}", *result["reasons"]]))
    print(f"Harm: {result['harm'].replace('_', ' ')}")
    print(*wording_of(Run(run).summary()).batch_figures(result), sep="\n")
    metric = None if result["labelled"] else result["estimated_metric"]
    if metric and metric["score"] is not None:
        title = metric_title(metric["name"], metric["positive"])
        print(f"If the model's probabilities still hold, its {title} is {metric['score']:.2f}.")
    print(f"Unlike anything that the run has seen: {result['unknown_share']:.0%} of the batch.")
    _print_changes(result)
    if result["in_history"]:
        print(f"\nThe history is in {run / 'report.html'}.")
    print_steps(monitoring_steps(Run(run), result, batch))
