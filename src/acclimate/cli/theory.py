"""`acclimate theory`: parse a study's options, print its table and save its figure."""

import functools
import json
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer, echo

from acclimate.cli.options import as_command
from acclimate.cli.printing import print_table
from acclimate.errors import AcclimateError
from acclimate.extras import require

if TYPE_CHECKING:  # NumPy, SciPy and matplotlib are imported late, to keep --help fast.
    from acclimate.research.theory.study import Study

app = Typer(
    help="Study the two papers' Gaussian models. Each command prints a table and saves a figure.",
    no_args_is_help=True,
)
MOST_TASKS = 100_000

K = Annotated[int, Option("-k", help="Contrastive features.")]
KOrAll = Annotated[int | None, Option("-k", help="Contrastive features.", show_default="all")]
Kappa = Annotated[float, Option(help="Weight of the whitening penalty.")]
Unlabelled = Annotated[
    int | None, Option(help="Unlabelled points per domain.", show_default="the population")
]
Seed = Annotated[int, Option(help="Seed of the samples.")]
Seeds = Annotated[int, Option(help="Number of seeds to average over.")]
Json = Annotated[
    bool, Option("--json", help="Print one JSON object; save a figure only if --out is set.")
]


class OutputFlags:
    """Where a study's results go.

    Attributes:
        out: The figure: a .png, .pdf or .svg file. By default it is theory-STUDY.png.
    """

    out: Path | None = None
    as_json: Json = False


class ShiftFlags:
    """The shift model's parameters. The defaults are Example 1 of Garg et al.

    Attributes:
        gamma: Margin of the invariant feature.
        sigma_sp: Standard deviation of the target's spurious part.
        sigma_in_sq: Variance of the noise in the invariant part.
        d_in: Invariant dimensions.
        d_sp: Spurious dimensions.
    """

    gamma: float = 0.5
    sigma_sp: float = 1.0
    sigma_in_sq: float = 0.05
    d_in: int = 5
    d_sp: int = 20


Shift = Annotated[Any, ShiftFlags]


class Swept(StrEnum):
    MARGIN = "margin"
    NOISE = "noise"
    K = "k"
    KAPPA = "kappa"


def _study(make: Callable[..., "Study"]) -> None:
    """Register a function that returns a study as a command, with --out and --json."""

    @functools.wraps(make)
    def command(out: Path | None, as_json: bool, **given: Any) -> None:
        if out is not None and out.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise AcclimateError(f"Cannot save a figure as {out}. End --out in .png, .pdf or .svg.")
        study, name = make(**given), make.__name__.replace("_", "-")
        if as_json:
            echo(json.dumps(study.rows[0] if name == "stoc" else study.to_json()))
        else:
            echo(f"{study.title}\n")
            texts = sum(isinstance(cell, str) for cell in study.rows[0].values())
            print_table(study.rows[0], study.text_rows(), texts)
            echo()
            name = f"{name}-{given['over']}" if "over" in given else name
            out = out or Path(f"theory-{name}.png")
        for note in study.notes:
            echo(note, err=as_json)
        if out is not None:
            from acclimate.research.theory.figure import save_figure

            save_figure(study, out)
            echo(f"Saved {out}", err=True)

    app.command()(as_command(command, OutputFlags))


@_study
def stoc(
    *,
    k: KOrAll = None,
    kappa: float | None = None,
    labels: int | None = None,
    unlabelled: Unlabelled = None,
    step_size: float = 0.1,
    steps: int = 2_000,
    seed: Seed = 0,
    **model: Shift,
) -> "Study":
    """Target accuracy of ERM, ST, CL and STOC under shift.

    Args:
        kappa: Weight of the whitening penalty. By default it is a hard constraint.
        labels: Labelled source points. By default the whole population is labelled.
        step_size: Step size of self-training.
        steps: Steps of self-training.
    """
    from acclimate.research.theory import ShiftModel, Training, stoc_studies

    training = Training(
        k=k, kappa=kappa, labels=labels, unlabelled=unlabelled, step_size=step_size, steps=steps
    )
    return stoc_studies.with_shift(ShiftModel(**model), training, seed)


@_study
def features(
    *, k: K = 10, kappa: Kappa = 0.5, unlabelled: int = 20_000, seed: Seed = 0, **model: Shift
) -> "Study":
    """The Barlow Twins solution: constrained, regularised and from a sample.

    Args:
        unlabelled: Points per domain in the sample.
    """
    from acclimate.research.theory import ShiftModel, stoc_studies

    return stoc_studies.barlow_twins_solution(ShiftModel(**model), k, kappa, unlabelled, seed)


@_study
def theorems(*, k: KOrAll = None, **model: Shift) -> "Study":
    """The theorems' formulas beside measured values."""
    from acclimate.research.theory import ShiftModel, theorems

    return theorems.theorems_study(ShiftModel(**model), k)


@_study
def sweep(over: Swept, *, k: KOrAll = None, **model: Shift) -> "Study":
    """Accuracy against the margin, the spurious noise, k or the regulariser.

    Args:
        over: What to vary. Its own option is then ignored.
    """
    from acclimate.research.theory import ShiftModel, stoc_studies

    return stoc_studies.sweep(over, ShiftModel(**model), k)


@_study
def pretraining(*, k: K = 10, kappa: Kappa = 0.5, seeds: Seeds = 5, **model: Shift) -> "Study":
    """CL and STOC against the progress of pretraining by gradient descent."""
    from acclimate.research.theory import ShiftModel, stoc_studies

    return stoc_studies.pretraining(ShiftModel(**model), k, kappa, seeds)


@_study
def samples(*, k: K = 10, seeds: Seeds = 5, **model: Shift) -> "Study":
    """The four methods from finite samples, against the number of unlabelled points."""
    from acclimate.research.theory import ShiftModel, stoc_studies

    return stoc_studies.sample_size(ShiftModel(**model), k, seeds)


@_study
def no_shift(
    *,
    k: K = 10,
    labels: int = 100,
    unlabelled: Unlabelled = None,
    seeds: Seeds = 20,
    **model: Shift,
) -> "Study":
    """The four methods when the labels come from the target itself.

    Args:
        labels: Labelled target points.
    """
    from acclimate.research.theory import ShiftModel, Training, stoc_studies

    training = Training(k=k, labels=labels, unlabelled=unlabelled)
    return stoc_studies.without_shift(ShiftModel(**model), training, seeds)


@_study
def margin_bound(*, k: K = 10, seeds: Seeds = 5, **model: Shift) -> "Study":
    """The margin bound beside the measured error of ERM and CL, without shift."""
    from acclimate.research.theory import ShiftModel, theorems

    return theorems.margin_bound_study(ShiftModel(**model), k, seeds)


@_study
def relu(*, scaled: bool = False, seeds: Seeds = 1, **model: Shift) -> "Study":
    """The methods with a ReLU encoder, frozen and fine-tuned, on the table pipeline.

    Args:
        scaled: Scale the columns first, as adapt does.
    """
    require("torch", "This study")
    from acclimate.research.relu_toy import relu_study
    from acclimate.research.theory import ShiftModel

    return relu_study(ShiftModel(**model), scaled, seeds)


@_study
def transfer(*, seeds: Seeds = 20) -> "Study":
    """Subspace error and excess risk of the estimators in five settings."""
    from acclimate.research.theory.transfer import reference_settings

    return reference_settings(seeds)


class TransferFlags:
    """The transfer model's parameters.

    Attributes:
        p: Input dimension.
        r: Dimension of the shared subspace.
        n: Labels per source task.
        sparsity: Coordinates that carry signal. By default all of them do.
        target_labels: Labels on the target task.
    """

    p: int = 100
    r: int = 3
    n: int = 50
    sparsity: int | None = None
    target_labels: int = 100


@_study
def estimators(
    *,
    tasks: str = "30x0.5,30x2",
    l2: float | None = None,
    linf: float | None = None,
    unlabelled: int = 1_000,
    seeds: Seeds = 20,
    **parameters: Annotated[Any, TransferFlags],
) -> "Study":
    """The estimators on a model of your own.

    Args:
        tasks: Groups of source tasks, as COUNTxNORM,COUNTxNORM.
        l2: Add l2 training at this epsilon.
        linf: Add l-infinity training at this epsilon.
        unlabelled: Pseudo-labelled points per task.
    """
    from acclimate.research.theory import TransferModel, transfer

    model = TransferModel(norms=_parse_norms(tasks), **parameters)
    return transfer.estimators(model, l2, linf, unlabelled, seeds)


@_study
def limits(*, seeds: Seeds = 20) -> "Study":
    """Subspace error against epsilon and the unlabelled count: where each estimator fails."""
    from acclimate.research.theory import transfer

    return transfer.limits(seeds)


@_study
def rates(*, seeds: Seeds = 20) -> "Study":
    """How the errors fall with labels per task and with the number of tasks."""
    from acclimate.research.theory import transfer

    return transfer.rates(seeds)


def _parse_norms(text: str) -> tuple[float, ...]:
    advice = (
        f"Cannot use --tasks {text!r}. Write groups as COUNTxNORM, such as 50x0.5,10x6, "
        f"with counts from 1 to {MOST_TASKS:,}."
    )
    try:
        pairs = (group.split("x") for group in text.split(","))
        groups = [(int(count), float(norm)) for count, norm in pairs]
    except ValueError as error:
        raise AcclimateError(advice) from error
    if not all(1 <= count <= MOST_TASKS for count, _ in groups):
        raise AcclimateError(advice)
    return tuple(norm for count, norm in groups for _ in range(count))
