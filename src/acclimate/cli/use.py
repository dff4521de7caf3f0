"""Commands that use a finished run: predict, evaluate and export."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from acclimate.cli import options
from acclimate.cli.options import Probabilities, sets_operating_point
from acclimate.cli.printing import print_table
from acclimate.console import amount
from acclimate.errors import AcclimateError
from acclimate.store.run import holds_predictions, refuse_other_file

# Commands that use a finished run: predict, evaluate and export.

WIDEST_CONFUSION = 15


def _load(run: Path, model: str) -> Any:
    options.start_engine()
    from acclimate.classifier import Classifier

    return Classifier(run, cast(Any, model))


@sets_operating_point
def predict(
    run: options.RunFolder,
    inputs: Annotated[Path, typer.Argument(metavar="INPUT", help="The items to label.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
    model: options.WhichModel = "delivered",
    probabilities: Probabilities = False,
    *,
    rule: dict[str, Any],
) -> None:
    """Label new data with a run's model."""
    from acclimate.data.tables import write_csv

    if out.is_dir() or out.resolve() == inputs.resolve():
        raise AcclimateError(f"--out must name a new CSV file, and {out} is a folder or the input.")
    refuse_other_file(out, "a file of predictions", holds_predictions)
    classifier, counts, point = _load(run, model), Counter[str](), {}
    from acclimate.classifier import predicted
    from acclimate.deploy.operating_point import Rule

    def counted(part: Any) -> Any:
        point.update(part.attrs)
        counts["all"] += len(part)
        if "flagging" in point:
            counts["flagged"] += (part["label"] == point["flagging"]["positive"]).sum()
        if "triage" in point:
            counts.update(part["action"].value_counts().to_dict())
        return part

    write_csv(out, map(counted, predicted(classifier, inputs, probabilities, Rule(**rule))))
    print(f"Wrote {counts['all']:,} predictions to {out}.")
    if "flagging" in point:
        share, name = counts["flagged"] / counts["all"], point["flagging"]["positive"]
        print(f"Flagged as {name!r}: {counts['flagged']:,} ({share:.1%}).")
    if "triage" in point:
        basis = "the audit's bound" if point["triage"]["is_bound"] else "an estimate"
        print(f"By {basis}: accept {counts['accept']:,}, review {counts['review']:,}.")


def _print_findings(scores: dict[str, Any]) -> None:
    from acclimate.report.headline import SCORE_TITLES

    values = [
        f"{title} {'undefined' if scores[key] is None else format(scores[key], '.3f')}"
        for key, title in SCORE_TITLES.items()
    ]
    name, threshold = scores["positive"], scores["threshold"]
    about = "As means over the classes" if name is None else f"For {name!r}"
    about += "" if threshold is None else f", at a threshold of {threshold:g}"
    print(f"{about}: {', '.join(values)}")


def _print_scores(scores: dict[str, Any]) -> None:
    print(f"Accuracy: {scores['accuracy']:.2%} on {scores['count']:,} items")
    print(f"Always guessing {scores['commonest_class']!r}: {scores['commonest_accuracy']:.2%}")
    if "robust_accuracy" in scores:
        attack = f"{scores['attack']} attack, epsilon {scores['epsilon']:g}"
        print(f"Robust accuracy: {scores['robust_accuracy']:.2%} ({attack})")
    print(f"Mean over classes: {scores['balanced_accuracy']:.2%}")
    if "metric" in scores:
        _print_findings(scores)
    if scores.get("novelty_auroc") is not None:
        print(
            f"Of no known class: {scores['unknown_share']:.1%} of the items, of which "
            f"{scores['unknown_recall']:.1%} are labelled (other). Novelty's AUROC is "
            f"{scores['novelty_auroc']:.3f}. Accuracy on the rest: {scores['known_accuracy']:.2%}"
        )
    print()
    classes, rows = scores["classes"], []
    narrow = len(classes) <= WIDEST_CONFUSION
    for number, (name, counts) in enumerate(zip(classes, scores["confusion"], strict=False)):
        if name in scores["per_class_accuracy"]:
            count, other = max((n, classes[o]) for o, n in enumerate(counts) if o != number)
            details = counts if narrow else [f"{other} ({count})" if count else ""]
            rows.append(
                [
                    f"{number}: {name}" if narrow and name != str(number) else name,
                    f"{scores['per_class_accuracy'][name]:.1%}",
                    *details,
                ]
            )
    headers = (
        [f"as {number}" for number in range(len(classes))] if narrow else ["Most often taken for"]
    )
    print_table(["Class", "Accuracy", *headers], rows)
    print(
        f"\nConfidence is off from accuracy by {100 * scores['calibration_error']:.1f} points on "
        "average:\n"
    )
    bins = [
        (f"{b['confidence']:.0%}", f"{b['accuracy']:.0%}", b["count"])
        for b in scores["calibration"]
    ]
    print_table(["Confidence", "Accuracy", "Items"], bins, text_columns=0)


def _print_errors(scores: dict[str, Any]) -> None:
    from acclimate.report.headline import written

    print(f"Mean absolute error: {amount(scores['mae'])} on {scores['count']:,} items")
    print(f"Always guessing their median: {amount(scores['median_mae'])}")
    print(f"Root mean squared error: {amount(scores['rmse'])}. R²: {written(scores, 'r2')}")
    print(f"Bias (predicted less true): {amount(scores['bias'])}")
    print(
        f"Its {scores['level']:.0%} intervals hold {scores['coverage']:.1%} of the true values, "
        f"and are {amount(scores['width'])} wide on average.\n"
    )
    rows = [
        (
            f"{amount(band['from'])} to {amount(band['to'])}",
            f"{band['count']:,}",
            *(amount(band[key]) for key in ("mae", "bias")),
            f"{band['coverage']:.0%}",
        )
        for band in scores["bands"]
    ]
    print_table(["Predicted", "Items", "Error", "Bias", "Coverage"], rows)


_PRINTERS = {"classification": _print_scores, "regression": _print_errors}


def evaluate(
    run: options.RunFolder,
    labelled: options.Labelled,
    attack: Annotated[str | None, typer.Option(help="Also score under PGD: l2 or linf.")] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="The attack's radius; pixels span 0 to 1.")
    ] = None,
    model: options.WhichModel = "delivered",
    label_column: Annotated[
        str | None, typer.Option(help="If not the one used in training.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="If not the run's own.")] = None,
    positive: Annotated[
        str | None, typer.Option(help="The class to score against the rest.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Also score each of its subgroups.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Score a run on labelled data, and add the scores to its report."""
    classifier = _load(run, model)
    from acclimate.report.page import add_evaluation
    from acclimate.report.subgroups import subgroup_table
    from acclimate.store.run import Run

    scores = classifier.evaluate(
        labelled,
        attack=attack,
        epsilon=epsilon,
        label_column=label_column,
        metric=metric,
        positive=positive,
        by=by,
    )
    if model == "delivered":
        add_evaluation(Run(run), scores, labelled.name)
    if as_json:
        print(json.dumps(scores))
        return
    _PRINTERS[scores.get("task", "classification")](scores)
    if by is not None:
        print()
        print_table(*subgroup_table(scores["by"]))


@sets_operating_point
def export(
    run: options.RunFolder,
    out: Annotated[Path, typer.Option(help="The ONNX file, or the folder for MLflow.")],
    model: options.WhichModel = "delivered",
    format: Annotated[str, typer.Option(help="onnx or mlflow.")] = "onnx",
    *,
    rule: dict[str, Any],
) -> None:
    """Write the model for use elsewhere, with its preprocessing and any rule inside."""
    difference = _load(run, model).export(out, format=format, **rule)
    if format == "mlflow":
        print(f"Wrote {out}, which MLflow has opened. Its model card is {out / 'README.md'}.")
    else:
        print(f"Wrote {out}. In onnxruntime its outputs are within {difference:.0e} of the run's.")
        print(f"Its model card is {out.with_suffix('.card.md')}.")


# The command that serves a run.


@sets_operating_point
def serve(
    run: options.RunFolder,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Beyond localhost, set ACCLIMATE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8080,
    workers: Annotated[int, typer.Option(help="Processes, each with a copy of the model.")] = 1,
    monitor_every: Annotated[
        int | None, typer.Option(help="Keep the served inputs, and monitor each so many items.")
    ] = None,
    keep_in: Annotated[
        Path | None, typer.Option(help="The folder for those inputs. Else RUN/served.")
    ] = None,
    keep_mb: Annotated[float, typer.Option(help="The most that they may take on disk.")] = 1000,
    max_body_mb: Annotated[float, typer.Option(help="A larger request gets a 413.")] = 32,
    model: options.WhichModel = "delivered",
    probabilities: Probabilities = False,
    *,
    rule: dict[str, Any],
) -> None:
    """Answer HTTP requests in MLflow's scoring protocol, and watch them for shift."""
    options.start_engine()
    from acclimate.deploy.serve import command

    command.serve(
        run,
        host=host,
        port=port,
        workers=workers,
        monitor_every=monitor_every,
        keep_in=keep_in,
        keep_mb=keep_mb,
        max_body_mb=max_body_mb,
        model=cast(Any, model),
        probabilities=probabilities,
        **rule,
    )
