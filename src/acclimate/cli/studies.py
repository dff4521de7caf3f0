"""The commands that run the papers' experiments: compare and benchmark."""

import os
from pathlib import Path
from typing import Annotated, Any

from acclimate.cli import options
from acclimate.cli.options import EncoderFlags, ReadingFlags, parse_assignments
from acclimate.cli.printing import print_table
from acclimate.errors import AcclimateError
from acclimate.extras import require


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
        seeds: How many seeds to run.
        label_fraction: Keep this share of the source's labels.
        recipe: The STOC recipe that all four are cut from.
        views: tuned (acclimate's own, which already undo common shifts) or paper (the paper's
            crops, RandAugment and Cutout).
    """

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
    """Train ERM, ST, CL and STOC over several seeds, and tabulate them.

    Args:
        test: Labelled target data, used only for scoring.
        out: The study's folder. Repeat a command to resume it.
        learning_rates: Search these, as in 0.01,0.003.
        weight_decays: Search these, as in 0.05,0.
    """
    require("torch", "compare")
    from acclimate import api
    from acclimate.research.compare import tabulate

    flags["learning_rates"] = _numbers(learning_rates, "--learning-rates")
    flags["weight_decays"] = _numbers(weight_decays, "--weight-decays")
    keys = _overrides(assignments, flags, from_scratch)
    _print(out, **tabulate(api.compare(source, target, test, out, overrides=keys, **flags)))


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
            grid = Grid(
                root, source, task or (), recipe, amounts, label_fraction, scale, seeds, few
            )
            out = out or Path("runs", name)
            _print(out, *run_grid(grid, out, keys))
        else:
            search = scale == 1 if search is None else search
            protocol = Protocol(name, setting, scale, seeds, search, **flags)
            out = out or Path("runs", f"{name}-{setting}")
            _print(out, run_benchmark(protocol, root, out, keys))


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


def _print(out: Path, table: Any, gains: Any = ()) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    print("\nAccuracy in percent: mean ± standard deviation over seeds\n")
    print_table(table.columns, table.to_numpy(), 2 if "task" in table else 1)
    if len(gains):
        print("\nGains in points, paired by seed\n")
        print_table(gains.columns, gains.to_numpy())
    print(f"\nWrote the tables, and each seed's results.csv, in {out}.")
