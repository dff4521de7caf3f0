"""The commands. Each passes its options to the Python function, and prints the result.

They import that function only when they run, so that --help is instant.
"""

import json
import os
import textwrap
from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import acclimate
from acclimate.cli import options, printing
from acclimate.cli.options import EncoderFlags, ReadingFlags, RuleFlags, parse_assignments
from acclimate.console import command
from acclimate.errors import AcclimateError
from acclimate.extras import require


def demo(*, out: Path | None = None, files: Path | None = None) -> None:
    """Compare five ways to train on a real shift: 8 x 8 digits to MNIST. Works offline.

    Args:
        out: Keep the auto run, with its report, here.
        files: Train nothing: write the digits here as CSV files, to try commands on.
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
    print("\nAccuracy on 5,000 MNIST images, whose labels no training saw:\n")
    rows = [(name, DESCRIPTIONS[name], f"{score:.1%}") for name, score in accuracies.items()]
    printing.print_table(["Recipe", "What it does", "Accuracy"], rows, text_columns=2)
    if out:
        printing.print_closing_summary(out)
    else:
        print(f"\nWithout those labels, auto put the chance of a gain at {chance or 0:.0%}.")
        print(f"To adapt to your own data, see: {command('adapt', '--help')}")


def _answer(result: object, as_json: bool, in_words: Callable[..., None], *paths: Path) -> None:
    """Print a result as JSON, or else by calling `in_words(*paths, result)`."""
    if as_json:
        print(json.dumps(result))
    else:
        in_words(*paths, result)


def check(
    source: options.Source,
    target: options.Target,
    *,
    minutes: options.Minutes = None,
    as_json: options.Json = False,
    **reading: Annotated[Any, ReadingFlags],
) -> None:
    """Look the data over, and say what adapt would do with it. Trains nothing."""
    findings = acclimate.check(source, target, minutes=minutes, **reading)
    _answer(findings, as_json, printing.print_check)


class AdaptFlags:
    """The options that `acclimate.adapt` takes as they are.

    Attributes:
        recipe: auto, a name that `acclimate recipes` lists, a TOML file, or a method of your own as
            package.module:Class.
        devices: GPUs, or CPU processes, to train on.
        labelled_target: A few labelled items from the target domain.
        estimator: Your own scikit-learn model, as the one to beat and the fallback: a skops file,
            or a joblib file that you trust.
        network: Your own classifier of images or texts, to adapt and to beat: a timm or
            transformers folder or hub name, or a file of weights with --backbone. SOURCE is then
            optional.
        classes: The network's classes in the order of its outputs, as A,B,C. Else its config's.
        normalise: How the network's pictures are normalised: imagenet, half, none or R,G,B/R,G,B.
        baseline_predictions: Your own model's id,label for TARGET, as the model to beat.
        class_descriptions: A CSV of label,description: words for the classes of images or texts.
        metric: accuracy (the default), balanced-accuracy, f1, auc or average-precision. For
            regression: mae (the default), rmse or r2.
        level: For regression: the share of true values that intervals hold; 0.9.
        positive: The class to find. Of two: 1, true or yes, else the rarer.
        unknown: Label items of classes that SOURCE lacks as (other).
        tensorboard: Also log to RUN/tensorboard.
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
    """Train a model for TARGET from the labels in SOURCE, and say whether adapting helped.

    Args:
        target: Unlabelled data from where the model will run.
        out: The run's folder. Repeat a command to resume it.
        add_source: Pool another labelled source. May be repeated.
        target_shares: The target's class shares, if known: cat=0.7,dog=0.3.
    """
    shares = None if target_shares is None else _parse_shares(target_shares)
    flags |= {"target_shares": shares, "overrides": parse_assignments(assignments)}
    acclimate.adapt([source, *(add_source or [])], target, out, **flags)
    printing.print_closing_summary(out)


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
    inputs: Annotated[Path, Argument(metavar="INPUT", help="The items to label.")],
    *,
    out: Path,
    model: options.WhichModel = "delivered",
    probabilities: options.Probabilities = False,
    **rule: Annotated[Any, RuleFlags],
) -> None:
    """Label new data with a run's model.

    Args:
        out: The CSV file to write.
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
        basis = "the audit's bound" if point["triage"]["is_bound"] else "an estimate"
        print(f"By {basis}: accept {counts['accept']:,}, review {counts['review']:,}.")


def _load(run: Path, model: str) -> "acclimate.Predictor":
    return acclimate.Predictor(run, cast(Any, model))


class ScoringFlags:
    """The options of `evaluate`.

    Attributes:
        attack: Also score under PGD: l2 or linf.
        epsilon: The attack's radius; pixels span 0 to 1.
        label_column: If not the one used in training.
        metric: If not the run's own.
        positive: The class to score against the rest.
    """

    attack: str | None = None
    epsilon: float | None = None
    label_column: str | None = None
    metric: str | None = None
    positive: str | None = None
    by: Annotated[str | None, Option(metavar="COLUMN", help="Also score its subgroups.")] = None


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
    """Label target items in your browser, until they settle whether adapting helped.

    Args:
        batch: Label the monitored batch of this name instead, to learn whether it does harm.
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
    """Measure the gain and the accuracy with a label file, for a team or a remote machine.

    Args:
        size: Draw this many items to label, counting earlier ones; 50 at first.
        labels: Store and score a filled-in label file, or Label Studio's export.
        teach: Put further items of the sample in a second label file, teach.csv.
        format: csv, or label-studio to write its tasks and config as well.
    """
    result = acclimate.audit(run, size=size, labels=labels, teach=teach, format=format)
    _answer(result, as_json, printing.print_measurement if labels else printing.print_sample, run)


class UpdateFlags:
    """The options of `update`.

    Attributes:
        labels: id,label for items of RUN's target, besides the labels it has stored.
        target: New unlabelled data to adapt to.
        source: Labelled data, in place of the sample that RUN stored.
        baseline_predictions: Your own model's id,label for --target.
    """

    labels: Path | None = None
    target: Path | None = None
    source: Path | None = None
    baseline_predictions: Path | None = None


def update(run: options.RunFolder, *, out: Path, **flags: Annotated[Any, UpdateFlags]) -> None:
    """Make a new run that learns from your labels, adapts to a new target, or both.

    Args:
        out: The new run's folder. The old run is left as it is.
    """
    acclimate.update(run, out, **flags)
    printing.print_closing_summary(out)


class MonitorFlags:
    """The options of `monitor`.

    Attributes:
        name: The batch's name in the history; its file's by default.
        labels: id,label for items of BATCH, such as its filled-in label file.
        tolerance: The loss that counts as harm: 0.05 is 5 points, or 5% more error.
        baseline_predictions: Your own model's id,label for BATCH, to compare with.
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
    """Check a new batch for shift and, with a few labels, for harm.

    Args:
        batch: New data that the model is used on. Its labels, if any, count.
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
    """Write the model for use elsewhere, with its preprocessing and any rule inside.

    Args:
        out: The ONNX file, or the folder for MLflow or torch.
        format: onnx, mlflow, or torch for the network of adapt --network.
    """
    difference = _load(run, model).export(out, format=format, **rule)
    if format == "mlflow":
        print(f"Wrote {out}, which MLflow has opened. Its model card is {out / 'README.md'}.")
    elif format == "torch":
        print(f"Wrote {out}, which loads without acclimate. {out / 'README.md'} says how.")
    else:
        print(f"Wrote {out}. In onnxruntime its outputs are within {difference:.0e} of the run's.")
        print(f"Its model card is {out.with_suffix('.card.md')}.")


class ServerFlags:
    """The options of `serve`.

    Attributes:
        host: The address to listen on. Beyond localhost, set ACCLIMATE_TOKEN.
        port: 0 picks a free one.
        workers: Processes, each with a copy of the model.
        monitor_every: Keep the served inputs, and monitor each so many items.
        keep_in: The folder for those inputs. Else RUN/served.
        keep_mb: The most that they may take on disk.
        max_body_mb: A larger request gets a 413.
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
    """Answer HTTP requests in MLflow's scoring protocol, and watch them for shift."""
    acclimate.serve(run, **flags)


class TransferFlags:
    """The options that `acclimate.transfer` takes as they are.

    Attributes:
        fine_tune: Train the whole network, not only the last layer.
        shrink: Shrink images to this size, then enlarge them again.
        recipe: A TOML file with stages of your own.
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
    """Fit a new task, with its own classes, on a run's encoder.

    Args:
        out: The new run's folder. Repeat a command to resume it.
    """
    acclimate.transfer(run, labelled, out, overrides=parse_assignments(assignments), **flags)
    printing.print_closing_summary(out)


# The papers' experiments.


def recipes(name: Annotated[str | None, Argument(help="The recipe to print.")] = None) -> None:
    """List the named recipes, or print one as TOML, to save and change."""
    from acclimate.training.recipe import recipe_text

    if name:
        print(recipe_text(name), end="")
        return
    for one in acclimate.recipes():
        comments = takewhile(lambda line: line.startswith("# "), recipe_text(one).splitlines())
        summary = " ".join(line.removeprefix("# ") for line in comments)
        print(textwrap.fill(f"{one:<17}{summary}", 100, subsequent_indent=" " * 17))


class ComparisonFlags:
    """What a comparison includes.

    Attributes:
        ablation: Also pretrain on the source alone.
        probes: Also fit source and oracle linear probes.
    """

    ablation: bool = False
    probes: bool = False


class CompareFlags:
    """The options that `acclimate.compare` takes as they are.

    Attributes:
        recipes: What to compare, as A,B,C: names, TOML files, or methods as package.module:Class.
        seeds: How many seeds to run.
        label_fraction: Keep this share of the source's labels.
        recipe: Without --recipes: the STOC recipe that ERM, ST, CL and STOC are cut from.
        views: tuned (acclimate's own, which already undo common shifts) or paper (the paper's
            crops, RandAugment and Cutout).
    """

    recipes: str | None = None
    seeds: int = 3
    label_fraction: float = 1
    recipe: str = "stoc"
    views: str = "tuned"


def compare(
    source: options.Source,
    target: options.Target,
    *,
    test: Path,
    out: Path,
    learning_rates: str | None = None,
    weight_decays: str | None = None,
    from_scratch: options.FromScratch = False,
    assignments: options.Assignments = None,
    **flags: Annotated[Any, CompareFlags, ComparisonFlags, EncoderFlags, ReadingFlags],
) -> None:
    """Train recipes on the same data, seeds and steps. By default: ERM, ST, CL and STOC.

    Args:
        test: Labelled target data, used only for scoring.
        out: The study's folder. Repeat a command to resume it.
        learning_rates: Search these, as in 0.01,0.003.
        weight_decays: Search these, as in 0.05,0.
    """
    require("torch", "compare")
    from acclimate.research.compare import tabulate

    flags["learning_rates"] = _numbers(learning_rates, "--learning-rates")
    flags["weight_decays"] = _numbers(weight_decays, "--weight-decays")
    flags |= {"overrides": _overrides(assignments, flags, from_scratch)}
    _print_tables(out, **tabulate(acclimate.compare(source, target, test, out, **flags)))
    if os.environ.get("RANK", "0") == "0":
        print(f"The curves are in {out / 'curves.png'}, and each seed's run is in {out / 'runs'}.")


def benchmark(
    name: str,
    *,
    root: Path | None = None,
    out: Path | None = None,
    setting: str = "uda",
    scale: float = 1,
    seeds: int = 1,
    search: bool | None = None,
    source: Path | None = None,
    task: list[str] | None = None,
    percents: str = "0,200,500,900",
    shots: str | None = None,
    label_fraction: float = 0.1,
    recipe: str | None = None,
    assignments: options.Assignments = None,
    **flags: Annotated[Any, ComparisonFlags, EncoderFlags],
) -> None:
    """Rerun one of the papers' benchmarks, and print it beside the published figures.

    Args:
        name: living17, nonliving26, entity13, entity30, fmow, officehome, visda, cifar10 or
            robust-transfer.
        root: Where the data set is.
        out: The study's folder; runs/NAME by default.
        setting: uda (with shift) or ssl (no shift).
        scale: Multiply every stage's length by this.
        seeds: How many seeds to run.
        search: Search the paper's grid; by default only at scale 1.
        source: robust-transfer: a labelled source in place of ImageNet.
        task: robust-transfer: a folder with train/ and test/, or a torchvision set. May be
            repeated.
        percents: robust-transfer: amounts of pseudo-labels.
        shots: robust-transfer: also learn each task from so many labels a class.
        label_fraction: robust-transfer: the share of labels kept.
        recipe: robust-transfer: the recipe for the source.
    """
    require("torch", "benchmark")
    from acclimate.research.paper_benchmarks import Protocol, run_benchmark
    from acclimate.research.robust_transfer import Grid, run_grid
    from acclimate.training.launch import joined

    if not 0 < scale < float("inf"):
        raise AcclimateError(f"--scale must be positive, not {scale:g}.")
    keys = _overrides(assignments, flags)
    with joined():
        if name == "robust-transfer":
            amounts, few = _numbers(percents, "--percents") or [0], _numbers(shots, "--shots")
            tasks, out = task or (), out or Path("runs", name)
            grid = Grid(root, source, tasks, recipe, amounts, label_fraction, scale, seeds, few)
            _print_tables(out, *run_grid(grid, out, keys))
        else:
            search = scale == 1 if search is None else search
            protocol = Protocol(name, setting, scale, seeds, search, **flags)
            out = out or Path("runs", f"{name}-{setting}")
            _print_tables(out, run_benchmark(protocol, root, out, keys))


def _overrides(
    assignments: list[str] | None, flags: dict[str, Any], from_scratch: bool = False
) -> dict[str, Any]:
    """Return the recipe keys that the options set. The encoder's are taken out of `flags`."""
    from acclimate.api import recipe_overrides

    encoder = {name: flags.pop(name) for name in EncoderFlags.__annotations__}
    return recipe_overrides(parse_assignments(assignments), from_scratch=from_scratch, **encoder)


def _numbers(text: str | None, flag: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")] if text else []
    except ValueError as error:
        raise AcclimateError(f"{flag} takes numbers separated by commas, not {text!r}.") from error


def _print_tables(out: Path, table: Any, gains: Any = ()) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    print("\nAccuracy in percent: mean ± standard deviation over seeds\n")
    printing.print_table(table.columns, table.to_numpy(), 2 if "task" in table else 1)
    if len(gains):
        print("\nGains in points, paired by seed\n")
        printing.print_table(gains.columns, gains.to_numpy())
    print(f"\nWrote the tables, and each seed's results.csv, in {out}.")


COMMANDS = (
    *(demo, check, adapt, predict, evaluate, label, audit),
    *(update, monitor, export, serve, transfer),
)
STUDIES = (recipes, compare, benchmark)
