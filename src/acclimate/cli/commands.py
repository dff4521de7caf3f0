"""The commands. Each passes its options to the Python function, and prints the result.

They import that function only when they run, so that --help is instant.
"""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import acclimate
from acclimate.cli import options, printing
from acclimate.cli.options import EncoderFlags, ReadingFlags, RuleFlags, parse_assignments
from acclimate.console import command, say, set_to
from acclimate.errors import AcclimateError
from acclimate.extras import require


def demo(*, out: Path | None = None, files: Path | None = None) -> None:
    """Compare five ways to train, on handwritten digits. Works offline.

    The source is scikit-learn's 8 x 8 digits, and the target is MNIST.

    Args:
        out: Keep the run of the auto recipe, with its report, in this folder.
        files: Write the digits to this folder as CSV files, to try other commands on. Nothing is
            trained.
    """
    if files and out:
        raise AcclimateError("--files trains nothing, so there is no run for --out. Give only one.")
    if files:
        from acclimate.research.demo_digits import FILES, write_files

        sizes = write_files(files)
        print(f"Wrote {files}:")
        for name, contents in FILES.items():
            print(f"  {name:<16}  {sizes[name]:>5,} {contents}")
        print(f"Next: {command('check', files / 'source.csv', files / 'target.csv')}")
        return
    require("demo", "The demo")
    require("torch", "The demo")
    from acclimate.research.demo import DESCRIPTIONS, run_demo

    accuracies, chance = run_demo(out)
    print("\nAccuracy on 5,000 MNIST images, whose labels were not used in training:\n")
    rows = [(name, DESCRIPTIONS[name], f"{score:.1%}") for name, score in accuracies.items()]
    printing.print_table(["Recipe", "What it does", "Accuracy"], rows, text_columns=2)
    if out:
        printing.print_closing_summary(out)
    else:
        print(f"\nWithout those labels, auto estimated the chance of a gain at {chance or 0:.0%}.")
        print(f"To adapt to your own data, see: {command('adapt', '--help')}")


def _answer(result: object, as_json: bool, in_words: Callable[..., None], *paths: Path) -> None:
    """Print a result as JSON, or else by calling `in_words(*paths, result)`."""
    if as_json:
        print(json.dumps(result))
    else:
        in_words(*paths, result)


def _write_run(function: Callable[..., object], *inputs: object, out: Path, **flags: Any) -> None:
    """Call a function that writes a run, and print its summary. The model is not loaded again."""
    from acclimate.api import opens_runs

    with set_to(opens_runs, False):
        function(*inputs, out=out, **flags)
    printing.print_closing_summary(out)


def check(
    source: options.Source,
    target: options.Target,
    *,
    minutes: options.Minutes = None,
    as_json: options.Json = False,
    **reading: Annotated[Any, ReadingFlags],
) -> None:
    """Look for problems in the data, and show what adapt would do. Trains nothing."""
    findings = acclimate.check(source, target, minutes=minutes, **reading)
    _answer(findings, as_json, printing.print_check)


class AdaptFlags:
    """The options that `acclimate.adapt` takes as they are.

    Attributes:
        recipe: How to train. auto picks a recipe that suits the data. You can also give a name that
            `acclimate recipes` lists, a TOML file, or your own method as package.module:Class.
        devices: The number of GPUs, or of CPU processes, to train on.
        labelled_target: A few labelled items from the target domain, to train on as well.
        estimator: Your own scikit-learn model, as a skops file or a joblib file that you trust. It
            becomes the baseline: the adapted model is compared with it, and you keep it unless the
            adapted one is expected to be better.
        network: Your own classifier of images or texts, which is adapted and is also the baseline.
            Give a timm or transformers folder, a name on the Hugging Face Hub, or a file of weights
            together with --backbone. SOURCE is then optional.
        classes: The classes of --network in the order of its outputs, as A,B,C. By default they
            come from its config.
        normalise: How images are normalised for --network: imagenet, half, none, or the means and
            standard deviations as R,G,B/R,G,B.
        baseline_predictions: Your own model's predictions for TARGET, as a table with the columns
            id and label. They become the baseline that acclimate's model is compared with.
        class_descriptions: A CSV file with the columns label and description, which describes each
            class of images or texts in words.
        metric: The metric to optimise and report: accuracy (the default), balanced-accuracy, f1,
            auc or average-precision. For regression: mae (the default), rmse or r2.
        level: For regression, the share of true values that the prediction intervals should
            contain. It is 0.9 by default.
        positive: The class that you want to find. With two classes, the default is the one named 1,
            true or yes, or else the rarer one.
        unknown: Detect items of classes that are not in SOURCE, and label them (other).
        tensorboard: Also write the training log for TensorBoard, to RUN/tensorboard.
    """

    recipe: str = "auto"
    from_scratch: options.FromScratch = False
    minutes: options.Minutes = None
    seed: options.Seed = None
    devices: int = 1
    labelled_target: Path | None = None
    estimator: Path | None = None
    network: str | None = None
    classes: str | None = None
    normalise: str | None = None
    baseline_predictions: Path | None = None
    class_descriptions: Path | None = None
    metric: str | None = None
    level: float | None = None
    positive: str | None = None
    unknown: bool = False
    tensorboard: bool = False


def adapt(
    source: options.Source,
    target: Path | None = None,
    *,
    out: Path,
    add_source: list[Path] | None = None,
    target_shares: str | None = None,
    assignments: options.Assignments = None,
    **flags: Annotated[Any, AdaptFlags, EncoderFlags, ReadingFlags],
) -> None:
    """Train a model for TARGET from the labels in SOURCE.

    It compares the adapted model with a baseline, and says whether adapting helped.

    Args:
        target: Unlabelled data from where the model will be used.
        out: The folder to save the run in. To resume an interrupted run, repeat the command.
        add_source: More labelled data, which is pooled with SOURCE. May be repeated.
        target_shares: The share of each class in the target, if you know it, as in cat=0.7,dog=0.3.
    """
    shares = None if target_shares is None else _parse_shares(target_shares)
    flags |= {"target_shares": shares, "overrides": parse_assignments(assignments)}
    _write_run(acclimate.adapt, [source, *(add_source or [])], target, out=out, **flags)


def _parse_shares(text: str) -> dict[str, float]:
    try:
        pairs = [part.rsplit("=", 1) for part in text.split(",")]
        return {name.strip(): float(share) for name, share in pairs}
    except ValueError as error:
        raise AcclimateError(
            f"--target-shares takes CLASS=SHARE pairs such as cat=0.7,dog=0.3, not {text!r}."
        ) from error


def predict(
    run: options.RunFolder,
    inputs: Annotated[Path, Argument(metavar="INPUT", help="The items to make predictions for.")],
    *,
    out: Path,
    model: options.WhichModel = "delivered",
    probabilities: options.Probabilities = False,
    **rule: Annotated[Any, RuleFlags],
) -> None:
    """Make predictions for new data with a run's model.

    Args:
        out: The CSV file to write the predictions to.
    """
    from acclimate.classifier import predicted
    from acclimate.data.tables import write_csv
    from acclimate.deploy.operating_point import Rule
    from acclimate.store.outputs import holds_predictions, refuse_other_file

    if out.is_dir() or out.resolve() == inputs.resolve():
        raise AcclimateError(f"--out must name a new CSV file, and {out} is a folder or the input.")
    refuse_other_file(out, "a file of predictions", holds_predictions)
    counts, point = Counter[str](), {}

    def counted(part: Any) -> Any:
        point.update(part.attrs)
        counts["all"] += len(part)
        if "flagging" in point:
            counts["flagged"] += (part["label"] == point["flagging"]["positive"]).sum()
        if "triage" in point:
            counts.update(part["action"].value_counts().to_dict())
        return part

    write_csv(out, map(counted, predicted(_load(run, model), inputs, probabilities, Rule(**rule))))
    print(f"Wrote {counts['all']:,} predictions to {out}.")
    if "flagging" in point:
        share, name = counts["flagged"] / counts["all"], point["flagging"]["positive"]
        print(f"Flagged as {name!r}: {counts['flagged']:,} ({share:.1%}).")
    if "triage" in point:
        basis = "your audit's labels" if point["triage"]["is_bound"] else "an estimate"
        print(f"Accept {counts['accept']:,} and review {counts['review']:,}, based on {basis}.")


def _load(run: Path, model: str) -> "acclimate.Predictor":
    predictor = acclimate.Predictor(run, cast(Any, model))
    if "own_model" in predictor.summary:
        say(
            "This uses acclimate's model. The run has your model's predictions, but not your model."
        )
    return predictor


class ScoringFlags:
    """The options of `evaluate`.

    Attributes:
        attack: Also measure the accuracy under an adversarial attack (PGD) with this norm: l2 or
            linf.
        epsilon: The largest change that the attack may make to an image, where pixel values run
            from 0 to 1.
        label_column: The column that holds the labels. By default it is the one used in training.
        metric: The metric to report. By default it is the run's.
        positive: The class to score against all the others.
    """

    attack: str | None = None
    epsilon: float | None = None
    label_column: str | None = None
    metric: str | None = None
    positive: str | None = None
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Also give scores for each value of COLUMN.")
    ] = None


def evaluate(
    run: options.RunFolder,
    labelled: options.Labelled,
    *,
    model: options.WhichModel = "delivered",
    as_json: options.Json = False,
    **flags: Annotated[Any, ScoringFlags],
) -> None:
    """Score a run on labelled data, and add the scores to its report."""
    scores = _load(run, model).evaluate(labelled, **flags)
    if model == "delivered":
        from acclimate.report.page import add_evaluation

        add_evaluation(run, scores, labelled.name)
    _answer(scores, as_json, printing.print_evaluation)


def label(
    run: options.RunFolder, *, batch: str | None = None, port: int = 0, no_browser: bool = False
) -> None:
    """Label target items in your browser.

    The labels measure whether adapting helped. The page says when you have given enough of them,
    and has a button that updates the model.

    Args:
        batch: Label the monitored batch of this name instead, to find out whether the model does
            worse on it.
        port: The port on 127.0.0.1 to serve the page at. 0 picks a free one.
        no_browser: Only print the page's address, and do not open it.
    """
    if updated := acclimate.label(run, batch=batch, port=port, no_browser=no_browser):
        printing.print_closing_summary(updated)
    else:
        printing.print_labelling(run, batch)


def audit(
    run: options.RunFolder,
    *,
    size: int | None = None,
    labels: Path | None = None,
    teach: bool = False,
    format: str = "csv",
    as_json: options.Json = False,
) -> None:
    """Use a file of labels to measure whether adapting helped.

    Run it once to get a label file, which lists target items. Fill in their labels, and run it
    again with --labels. It does the job of `label` for a team, or on a machine with no browser.

    Args:
        size: The total number of items to label, including any that were picked before. The first
            sample has 50 by default.
        labels: A filled-in label file, or an export from Label Studio. Its labels are stored in
            the run, and the models are scored on them.
        teach: Write the next items of the sample to a second label file, teach.csv. This
            leaves audit.csv as it is. The labels in both files are used in the same way.
        format: csv, or label-studio to also write tasks and a config for Label Studio.
    """
    result = acclimate.audit(run, size=size, labels=labels, teach=teach, format=format)
    _answer(result, as_json, printing.print_measurement if labels else printing.print_sample, run)


class UpdateFlags:
    """The options of `update`.

    Attributes:
        labels: A table with the columns id and label, for items of RUN's target. These are used as
            well as the labels that RUN has stored.
        target: New unlabelled data to adapt to.
        source: Labelled data to train on, in place of the sample of the source that RUN stored.
        baseline_predictions: Your own model's predictions for --target, as a table with the columns
            id and label.
    """

    labels: Path | None = None
    target: Path | None = None
    source: Path | None = None
    baseline_predictions: Path | None = None


def update(run: options.RunFolder, *, out: Path, **flags: Annotated[Any, UpdateFlags]) -> None:
    """Make a new run from your labels, a new target, or both.

    The model learns from your labels, and adapts to any new target. You get the updated model,
    unless the labels favour the earlier one. The summary says which model you got, and why.

    Args:
        out: The folder to save the new run in. The old run is not changed.
    """
    _write_run(acclimate.update, run, out=out, **flags)


class MonitorFlags:
    """The options of `monitor`.

    Attributes:
        name: The batch's name in the run's history. By default it is the name of its file.
        labels: A table with the columns id and label, for items of BATCH, such as its filled-in
            label file.
        tolerance: How much worse the model must be for that to count as harm. 0.05 means 5
            percentage points of accuracy, or for regression 5% more error.
        baseline_predictions: Your own model's predictions for BATCH, as a table with the columns
            id and label, to compare with the run's model.
    """

    name: str | None = None
    labels: Path | None = None
    tolerance: float = 0.05
    baseline_predictions: Path | None = None


def monitor(
    run: options.RunFolder,
    batch: Path,
    *,
    as_json: options.Json = False,
    **flags: Annotated[Any, MonitorFlags],
) -> None:
    """Check whether a new batch of data has shifted.

    That needs no labels. With a few labels, it also checks whether the shift harms the model.

    Args:
        batch: New data that the model is used on. If it has labels, they are used too.
    """
    _answer(acclimate.monitor(run, batch, **flags), as_json, printing.print_batch, run, batch)


def export(
    run: options.RunFolder,
    *,
    out: Path,
    model: options.WhichModel = "delivered",
    format: str = "onnx",
    **rule: Annotated[Any, RuleFlags],
) -> None:
    """Export a run's model, for use in other software.

    The export includes the preprocessing, and any threshold that you set with the options below.

    Args:
        out: The file to write for onnx, or the folder for mlflow or torch.
        format: onnx, mlflow or torch. torch is only for runs made with adapt --network, and returns
            your network in the form that you gave it.
    """
    difference = _load(run, model).export(out, format=format, **rule)
    if format == "mlflow":
        print(f"Wrote {out}, and checked it in MLflow. Its model card is {out / 'README.md'}.")
    elif format == "torch":
        print(f"Wrote {out}, which loads without acclimate. {out / 'README.md'} says how.")
    else:
        print(f"Wrote {out}. In onnxruntime its outputs are within {difference:.0e} of the run's.")
        print(f"Its model card is {out.with_suffix('.card.md')}.")


class ServerFlags:
    """The options of `serve`.

    Attributes:
        host: The address to listen on. If other machines can reach it, set ACCLIMATE_TOKEN so that
            requests need a token.
        port: The port to listen on. 0 picks a free one.
        workers: The number of processes. Each holds a copy of the model.
        monitor_every: Save the inputs of requests, and check them for shift each time that this
            many items have arrived.
        keep_in: The folder for the saved inputs. By default it is RUN/served.
        keep_mb: The most disk space that the saved inputs may use, in megabytes.
        max_body_mb: The largest request allowed, in megabytes. A larger one gets HTTP status 413.
    """

    host: str = "127.0.0.1"
    port: int = 8080
    workers: int = 1
    monitor_every: int | None = None
    keep_in: Path | None = None
    keep_mb: float = 1000
    max_body_mb: float = 32
    model: options.WhichModel = "delivered"
    probabilities: options.Probabilities = False


def serve(run: options.RunFolder, **flags: Annotated[Any, ServerFlags, RuleFlags]) -> None:
    """Serve a run's model over HTTP, with MLflow's scoring protocol.

    With --monitor-every, it also checks the requests for shift.
    """
    acclimate.serve(run, **flags)


class TransferFlags:
    """The options that `acclimate.transfer` takes as they are.

    Attributes:
        fine_tune: Train the whole network, not only the last layer.
        shrink: Shrink images to this many pixels, then enlarge them again. Prediction does so too.
        recipe: How to train: the name of a recipe, or a TOML file with stages of your own.
    """

    fine_tune: bool = False
    shrink: int | None = None
    recipe: str | None = None
    minutes: options.Minutes = None
    seed: options.Seed = None


def transfer(
    run: options.RunFolder,
    labelled: options.Labelled,
    *,
    out: Path,
    assignments: options.Assignments = None,
    **flags: Annotated[Any, TransferFlags, ReadingFlags],
) -> None:
    """Train a model for a new task, using a run's encoder.

    The new task may have other classes than the run.

    Args:
        out: The folder to save the new run in. To resume an interrupted run, repeat the command.
    """
    overrides = parse_assignments(assignments)
    _write_run(acclimate.transfer, run, labelled, out=out, overrides=overrides, **flags)


COMMANDS = (
    *(demo, check, adapt, predict, evaluate, label, audit),
    *(update, monitor, export, serve, transfer),
)
