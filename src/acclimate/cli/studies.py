"""The commands for researchers: listing recipes, comparing them, and the papers' benchmarks."""

import textwrap
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import acclimate
from acclimate.cli import options, printing
from acclimate.cli.options import EncoderFlags, ReadingFlags, parse_assignments
from acclimate.console import is_first_process
from acclimate.errors import AcclimateError
from acclimate.extras import require


def recipes(name: Annotated[str | None, Argument(help="The recipe to print.")] = None) -> None:
    """List the built-in recipes, or print one as TOML to edit."""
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
        ablation: Run each recipe that pretrains once more, with pretraining on the source alone.
        probes: Also fit two linear classifiers on each trained encoder: one on the source's labels,
            and an oracle on the test labels, by cross-validation.
    """

    ablation: bool = False
    probes: bool = False


class CompareFlags:
    """The options that `acclimate.compare` takes as they are.

    Attributes:
        recipes: The recipes to compare, as A,B,C. Each is a name, a TOML file, or your own method
            as package.module:Class.
        seeds: How many seeds to run.
        label_fraction: Use only this share of the source's labels, such as 0.1.
        recipe: The STOC recipe from which ERM, ST, CL and STOC take their settings. It applies only
            without --recipes.
        views: The data augmentations to train with: tuned (acclimate's own, which already undo
            common shifts) or paper (the paper's crops, RandAugment and Cutout).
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
    """Compare several recipes on the same data, seeds and steps.

    By default they are the four methods of Garg et al.: training on the source alone (ERM),
    self-training (ST), contrastive learning (CL), and contrastive learning followed by
    self-training (STOC).

    Args:
        test: Labelled target data, used only for scoring.
        out: The folder to save the results in. To resume, repeat the command.
        learning_rates: Learning rates to choose the best from, as in 0.01,0.003.
        weight_decays: Weight decays to choose the best from, as in 0.05,0.
    """
    require("torch", "compare")
    from acclimate.research.compare import tabulate

    flags["learning_rates"] = _numbers(learning_rates, "--learning-rates")
    flags["weight_decays"] = _numbers(weight_decays, "--weight-decays")
    flags |= {"overrides": _overrides(assignments, flags, from_scratch)}
    _print_tables(out, **tabulate(acclimate.compare(source, target, test, out, **flags)))
    if is_first_process():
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
    """Rerun one of the papers' benchmarks.

    The results are printed beside the published figures.

    Args:
        name: The benchmark: living17, nonliving26, entity13, entity30, fmow, officehome, visda,
            cifar10 or robust-transfer.
        root: The folder that holds the data set.
        out: The folder to save the results in. By default it is under runs/.
        setting: uda (domain adaptation, with a shift) or ssl (semi-supervised, with no shift).
        scale: Multiply the length of every training stage by this, such as 0.1 for a quick trial.
        seeds: How many seeds to run.
        search: Search the paper's learning rates and weight decays. By default this is done only
            if --scale is 1.
        source: For robust-transfer: labelled data to use in place of ImageNet.
        task: For robust-transfer: a task to transfer to. It is a folder with train/ and test/, or
            the name of a torchvision data set. May be repeated.
        percents: For robust-transfer: how many pseudo-labelled items to add, as percentages of the
            number of labelled items.
        shots: For robust-transfer: also train each task with only this many labels per class, as
            in 5,10,20.
        label_fraction: For robust-transfer: the share of the source that keeps its labels.
        recipe: For robust-transfer: the recipe that trains on the source.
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
    if not is_first_process():
        return
    print("\nAccuracy in percent: mean ± standard deviation over seeds\n")
    printing.print_table(table.columns, table.to_numpy(), 2 if "task" in table else 1)
    if len(gains):
        print("\nGains in percentage points, between runs with the same seed\n")
        printing.print_table(gains.columns, gains.to_numpy())
    print(f"\nWrote the tables, and each seed's results.csv, in {out}.")


COMMANDS = (recipes, compare, benchmark)
