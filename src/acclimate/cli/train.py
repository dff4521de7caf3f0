"""Commands that train: adapt, transfer and demo."""

from pathlib import Path
from typing import Annotated

import typer

from acclimate.cli import options
from acclimate.cli.printing import print_closing_summary, print_table
from acclimate.console import command
from acclimate.errors import AcclimateError

Out = Annotated[Path, typer.Option(help="The run's folder. Repeat a command to resume it.")]


def _parse_shares(text: str | None) -> dict[str, float] | None:
    if text is None:
        return None
    try:
        pairs = [part.rsplit("=", 1) for part in text.split(",")]
        return {name.strip(): float(share) for name, share in pairs}
    except ValueError as error:
        raise AcclimateError(
            f"--target-shares takes CLASS=SHARE pairs such as cat=0.7,dog=0.3, not {text!r}."
        ) from error


@options.reads_inputs
def adapt(
    source: options.Source,
    out: Out,
    target: Annotated[
        Path | None, typer.Argument(help="Unlabelled data from where the model will run.")
    ] = None,
    recipe: Annotated[
        str,
        typer.Option(
            help="auto, erm, st, cl, stoc, balanced-stoc, frozen, tuned, fine-tuned, robust, "
            "pseudo, "
            "pseudo-robust, or a TOML file."
        ),
    ] = "auto",
    backbone: options.Backbone = None,
    from_scratch: options.FromScratch = False,
    image_size: options.ImageSize = None,
    minutes: options.Minutes = None,
    seed: options.Seed = None,
    devices: options.Devices = 1,
    *,
    reading: options.Reading,
    add_source: Annotated[
        list[Path] | None, typer.Option(help="Pool another labelled source. May be repeated.")
    ] = None,
    labelled_target: Annotated[
        Path | None, typer.Option(help="A few labelled items from the target domain.")
    ] = None,
    target_shares: Annotated[
        str | None, typer.Option(help="The target's class shares, if known: cat=0.7,dog=0.3.")
    ] = None,
    estimator: Annotated[
        Path | None,
        typer.Option(
            help="Your own scikit-learn model, as the one to beat and the fallback: a skops file, "
            "or a joblib file that you trust."
        ),
    ] = None,
    baseline_predictions: Annotated[
        Path | None,
        typer.Option(help="Your own model's id,label for TARGET, as the model to beat."),
    ] = None,
    class_descriptions: Annotated[
        Path | None,
        typer.Option(help="A CSV of label,description: words for the classes of images or texts."),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            help="accuracy (the default), balanced-accuracy, f1, auc or average-precision. For "
            "regression: mae (the default), rmse or r2."
        ),
    ] = None,
    level: Annotated[
        float | None,
        typer.Option(help="For regression: the share of true values that intervals hold; 0.9."),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(help="The class to find. Of two: 1, true or yes, else the rarer.")
    ] = None,
    unknown: Annotated[
        bool, typer.Option("--unknown", help="Label items of classes that SOURCE lacks as (other).")
    ] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also log to RUN/tensorboard.")
    ] = False,
    assignments: options.Assignments = None,
) -> None:
    """Train a model for TARGET from the labels in SOURCE, and say whether adapting helped."""
    options.start_engine()
    from acclimate import api

    api.adapt(
        [source, *(add_source or [])],
        target,
        out,
        recipe=recipe,
        backbone=backbone,
        from_scratch=from_scratch,
        image_size=image_size,
        minutes=minutes,
        seed=seed,
        devices=devices,
        labelled_target=labelled_target,
        target_shares=_parse_shares(target_shares),
        estimator=estimator,
        baseline_predictions=baseline_predictions,
        class_descriptions=class_descriptions,
        metric=metric,
        level=level,
        positive=positive,
        unknown=unknown,
        overrides=options.parse_assignments(assignments),
        tensorboard=tensorboard,
        **reading,
    )
    print_closing_summary(out)


@options.reads_inputs
def transfer(
    run: options.RunFolder,
    labelled: options.Labelled,
    out: Out,
    fine_tune: Annotated[
        bool, typer.Option("--fine-tune", help="Train the whole network, not only the last layer.")
    ] = False,
    shrink: Annotated[
        int | None, typer.Option(help="Shrink images to this size, then enlarge them again.")
    ] = None,
    recipe: Annotated[str | None, typer.Option(help="A TOML file with stages of your own.")] = None,
    minutes: options.Minutes = None,
    seed: options.Seed = None,
    *,
    reading: options.Reading,
    assignments: options.Assignments = None,
) -> None:
    """Fit a new task, with its own classes, on a run's encoder."""
    options.start_engine()
    from acclimate import api

    api.transfer(
        run,
        labelled,
        out,
        fine_tune=fine_tune,
        shrink=shrink,
        recipe=recipe,
        minutes=minutes,
        seed=seed,
        overrides=options.parse_assignments(assignments),
        **reading,
    )
    print_closing_summary(out)


def _write_demo_files(folder: Path) -> None:
    from acclimate.research.demo_digits import FILES, write_files

    rows = write_files(folder)
    print(f"Wrote {folder}:")
    for name, contents in FILES.items():
        print(f"  {name:<16}  {rows[name]:>5,} {contents}")
    print(f"Next: {command('check', folder / 'source.csv', folder / 'target.csv')}")


def demo(
    out: Annotated[
        Path | None, typer.Option(help="Keep the auto run, with its report, here.")
    ] = None,
    files: Annotated[
        Path | None,
        typer.Option(help="Train nothing: write the digits here as CSV files, to try commands on."),
    ] = None,
) -> None:
    """Compare five ways to train on a real shift: 8 x 8 digits to MNIST. Works offline."""
    if files and out:
        raise AcclimateError("--files trains nothing, so there is no run for --out. Give only one.")
    if files:
        _write_demo_files(files)
        return
    options.start_engine()
    from acclimate.research.demo import DESCRIPTIONS, run_demo

    accuracies, verdict = run_demo(out)
    print("\nAccuracy on 5,000 MNIST images, whose labels no training saw:\n")
    print_table(
        ["Recipe", "What it does", "Accuracy"],
        [(name, DESCRIPTIONS[name], f"{accuracy:.1%}") for name, accuracy in accuracies.items()],
        text_columns=2,
    )
    if out:
        print_closing_summary(out)
    else:
        print(f"\nWithout those labels, auto's verdict was {verdict!r}.")
        print(f"To adapt to your own data, see: {command('adapt', '--help')}")
