"""Commands for a run's later life: update and monitor."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from acclimate.cli import options
from acclimate.cli.printing import print_closing_summary, print_steps, print_table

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
    from acclimate.report.deciding import metric_title
    from acclimate.report.registry import wording_of
    from acclimate.report.steps import monitoring_steps
    from acclimate.runs.run import Run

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
