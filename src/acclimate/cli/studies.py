"""Commands that run the papers' experiments: compare and benchmark."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from acclimate.cli import options
from acclimate.cli.printing import print_table
from acclimate.errors import AcclimateError

Seeds = Annotated[int, typer.Option(help="How many seeds to run.")]
Ablation = Annotated[bool, typer.Option("--ablation", help="Also pretrain on the source alone.")]
Probes = Annotated[bool, typer.Option("--probes", help="Also fit source and oracle linear probes.")]
ROBUST_TRANSFER = "robust-transfer"


def _numbers(text: str | None, flag: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")] if text else []
    except ValueError as error:
        raise AcclimateError(f"{flag} takes numbers separated by commas, not {text!r}.") from error


def _print(table: Any, out: Path, gains: Any = None) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    print("\nAccuracy in percent: mean ± standard deviation over seeds\n")
    print_table(list(table.columns), table.to_numpy(), 2 if "task" in table else 1)
    if gains is not None and len(gains):
        print("\nGains in points, paired by seed\n")
        print_table(list(gains.columns), gains.to_numpy(), 1)
    print(f"\nWrote the tables, and each seed's results.csv, in {out}.")


@options.reads_inputs
def compare(
    source: options.Source,
    target: options.Target,
    test: Annotated[Path, typer.Option(help="Labelled target data, used only for scoring.")],
    out: Annotated[Path, typer.Option(help="The study's folder. Repeat a command to resume it.")],
    seeds: Seeds = 3,
    ablation: Ablation = False,
    probes: Probes = False,
    label_fraction: Annotated[
        float, typer.Option(help="Keep this share of the source's labels.")
    ] = 1,
    learning_rates: Annotated[
        str | None, typer.Option(help="Search these, as in 0.01,0.003.")
    ] = None,
    weight_decays: Annotated[str | None, typer.Option(help="Search these, as in 0.05,0.")] = None,
    recipe: Annotated[
        str, typer.Option(help="The STOC recipe that all four are cut from.")
    ] = "stoc",
    views: Annotated[
        str,
        typer.Option(
            help="tuned (acclimate's own, which already undo common shifts) or paper (the "
            "paper's crops, RandAugment and Cutout)."
        ),
    ] = "tuned",
    backbone: options.Backbone = None,
    from_scratch: options.FromScratch = False,
    image_size: options.ImageSize = None,
    *,
    reading: options.Reading,
    assignments: options.Assignments = None,
) -> None:
    """Train ERM, ST, CL and STOC over several seeds, and tabulate them."""
    options.start_engine()
    from acclimate import api
    from acclimate.research.cells import summarise
    from acclimate.research.compare import gains

    results = api.compare(
        source,
        target,
        test,
        out,
        seeds=seeds,
        ablation=ablation,
        probes=probes,
        label_fraction=label_fraction,
        learning_rates=_numbers(learning_rates, "--learning-rates"),
        weight_decays=_numbers(weight_decays, "--weight-decays"),
        recipe=recipe,
        views=views,
        overrides=api.recipe_overrides(
            options.parse_assignments(assignments), backbone, from_scratch, image_size=image_size
        ),
        **reading,
    )
    _print(summarise(results, ["recipe"]), out, gains(results))


def benchmark(
    name: Annotated[
        str,
        typer.Argument(
            help="living17, nonliving26, entity13, entity30, fmow, officehome, visda, cifar10 or "
            "robust-transfer."
        ),
    ],
    root: Annotated[Path | None, typer.Option(help="Where the data set is.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="The study's folder; runs/NAME by default.")
    ] = None,
    setting: Annotated[str, typer.Option(help="uda (with shift) or ssl (no shift).")] = "uda",
    scale: Annotated[float, typer.Option(help="Multiply every stage's length by this.")] = 1,
    seeds: Seeds = 1,
    search: Annotated[
        bool | None, typer.Option(help="Search the paper's grid; by default only at scale 1.")
    ] = None,
    ablation: Ablation = False,
    probes: Probes = False,
    source: Annotated[
        Path | None, typer.Option(help="robust-transfer: a labelled source in place of ImageNet.")
    ] = None,
    task: Annotated[
        list[str] | None,
        typer.Option(
            help="robust-transfer: a folder with train/ and test/, or a torchvision set. May be "
            "repeated."
        ),
    ] = None,
    percents: Annotated[
        str, typer.Option(help="robust-transfer: amounts of pseudo-labels.")
    ] = "0,200,500,900",
    shots: Annotated[
        str | None,
        typer.Option(help="robust-transfer: also learn each task from so many labels a class."),
    ] = None,
    label_fraction: Annotated[
        float, typer.Option(help="robust-transfer: the share of labels kept.")
    ] = 0.1,
    recipe: Annotated[
        str | None, typer.Option(help="robust-transfer: the recipe for the source.")
    ] = None,
    backbone: options.Backbone = None,
    image_size: options.ImageSize = None,
    assignments: options.Assignments = None,
) -> None:
    """Rerun one of the papers' benchmarks, and print it beside the published figures."""
    options.start_engine()
    from acclimate.api import recipe_overrides
    from acclimate.research.paper_benchmarks import LAYOUTS, Protocol, run_benchmark
    from acclimate.research.robust_transfer import Grid, run_grid
    from acclimate.settings import suggestion
    from acclimate.training.launch import joined

    if name not in (*LAYOUTS, ROBUST_TRANSFER):
        raise AcclimateError(
            f"Unknown benchmark {name!r}. {suggestion(name, [*LAYOUTS, ROBUST_TRANSFER])}"
        )
    if not 0 < scale < math.inf:
        raise AcclimateError(f"--scale must be positive, not {scale:g}.")
    keys = recipe_overrides(options.parse_assignments(assignments), backbone, image_size=image_size)
    with joined():
        if name == ROBUST_TRANSFER:
            amounts = _numbers(percents, "--percents") or [0]
            few = _numbers(shots, "--shots")
            grid = Grid(
                root, source, task or (), recipe, amounts, label_fraction, scale, seeds, few
            )
            out = out or Path("runs", name)
            table, gains = run_grid(grid, out, keys)
            _print(table, out, gains)
            return
        if root is None:
            layout = LAYOUTS[name]
            raise AcclimateError(
                f"Give --root, a folder with {layout.expected}. The data comes from "
                f"{layout.origin}."
            )
        protocol = Protocol(
            name, setting, scale, seeds, scale == 1 if search is None else search, ablation, probes
        )
        out = out or Path("runs", f"{name}-{setting}")
        _print(run_benchmark(protocol, root, out, keys), out)
