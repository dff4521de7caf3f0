"""`acclimate theory`: parse a study's options, print its table and save its figure."""

import functools
import json
import pkgutil
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer, echo

from acclimate.cli.options import as_command
from acclimate.cli.printing import print_table

app = Typer(
    help="Study the two papers' Gaussian models. Each command prints a table and saves a figure.",
    no_args_is_help=True,
)

K = Annotated[int, Option("-k", help="The number of contrastive features.")]
KOrAll = Annotated[
    int | None, Option("-k", help="The number of contrastive features.", show_default="all")
]
Kappa = Annotated[float, Option(help="The weight of the whitening penalty in Barlow Twins.")]
Unlabelled = Annotated[
    int | None, Option(help="The number of unlabelled points per domain.", show_default="infinite")
]
Seed = Annotated[int, Option(help="The random seed for drawing the samples.")]
Seeds = Annotated[int, Option(help="The number of seeds to average over.")]
Json = Annotated[
    bool, Option("--json", help="Print one JSON object. A figure is then saved only with --out.")
]


class OutputFlags:
    """Where a study's results go.

    Attributes:
        out: Where to save the figure: a .png, .pdf or .svg file. The default is theory-STUDY.png.
    """

    out: Path | None = None
    as_json: Json = False


class ShiftFlags:
    """The shift model's parameters. The defaults are Example 1 of Garg et al.

    Attributes:
        gamma: The margin of the invariant feature, which predicts the label in both domains.
        sigma_sp: The standard deviation of the spurious features on the target, where they are
            only noise.
        sigma_in_sq: The variance of the noise in the invariant features.
        d_in: The number of invariant dimensions.
        d_sp: The number of spurious dimensions, which predict the label only on the source.
    """

    gamma: float = 0.5
    sigma_sp: float = 1.0
    sigma_in_sq: float = 0.05
    d_in: int = 5
    d_sp: int = 20


Shift = Annotated[Any, ShiftFlags]


class TransferFlags:
    """The transfer model's parameters.

    Attributes:
        p: The dimension of the inputs.
        r: The dimension of the subspace that all tasks share.
        n: The number of labels per source task.
        sparsity: The number of input coordinates that carry signal. By default all of them do.
        target_labels: The number of labels for the target task.
    """

    p: int = 100
    r: int = 3
    n: int = 50
    sparsity: int | None = None
    target_labels: int = 100


class Swept(StrEnum):
    MARGIN = "margin"
    NOISE = "noise"
    K = "k"
    KAPPA = "kappa"


def _study(path: str) -> Callable[[Callable[..., None]], None]:
    """Make a command that runs the study at `path`, which is a function in `acclimate.research`.

    The decorated function only declares the command's name, options and help. The study is imported
    when it runs, so that --help does not wait for NumPy and SciPy.
    """

    def register(declared: Callable[..., None]) -> None:
        command = functools.partial(_run, path, declared.__name__.replace("_", "-"))
        app.command()(as_command(functools.update_wrapper(command, declared), OutputFlags))

    return register


def _run(path: str, name: str, /, out: Path | None, as_json: bool, **given: Any) -> None:
    """Call a study with the options, then print it. It gets any `ShiftFlags` as one `model`."""
    from acclimate.theory import ShiftModel

    if out or not as_json:
        from acclimate.research.theory import figure

        stem = f"{name}-{given['over']}" if "over" in given else name
        figure.check_figure_path(out := out or Path(f"theory-{stem}.png"))
    if shift := {flag: given.pop(flag) for flag in ShiftFlags.__annotations__ if flag in given}:
        given["model"] = ShiftModel(**shift)
    study = pkgutil.resolve_name(f"acclimate.research.{path}")(**given)
    if as_json:
        echo(json.dumps(study.rows[0] if name == "stoc" else study.to_json()))
    else:
        echo(f"{study.title}\n")
        texts = sum(isinstance(cell, str) for cell in study.rows[0].values())
        print_table(study.rows[0], study.text_rows(), texts)
        echo()
    for note in study.notes:
        echo(note, err=as_json)
    if out:
        figure.save_figure(study, out)
        echo(f"Saved {out}", err=True)


@_study("theory.stoc_studies:with_shift")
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
) -> None:
    """Compute the target accuracy of the four methods under shift.

    They are source-only training (ERM), self-training (ST), contrastive learning (CL), and
    contrastive learning followed by self-training (STOC).

    Args:
        kappa: The weight of the whitening penalty in Barlow Twins. By default the features are
            whitened exactly.
        labels: The number of labelled source points. By default it is infinite.
        step_size: The step size of self-training.
        steps: The number of self-training steps.
    """


@_study("theory.stoc_studies:barlow_twins_solution")
def features(
    *, k: K = 10, kappa: Kappa = 0.5, unlabelled: int = 20_000, seed: Seed = 0, **model: Shift
) -> None:
    """Show the features that Barlow Twins learns: exact, regularised, and from a sample.

    Args:
        unlabelled: The number of points per domain in the sample.
    """


@_study("theory.theorems:theorems_study")
def theorems(*, k: KOrAll = None, **model: Shift) -> None:
    """Compare the formulas in the theorems of Garg et al. with measured values."""


@_study("theory.stoc_studies:sweep")
def sweep(over: Swept, *, k: KOrAll = None, **model: Shift) -> None:
    """Show how the four methods' accuracy changes with one parameter.

    Args:
        over: What to vary: margin (--gamma), noise (--sigma-sp), k (-k) or kappa (the whitening
            penalty). That parameter's own option is then ignored.
    """


@_study("theory.stoc_studies:pretraining")
def pretraining(*, k: K = 10, kappa: Kappa = 0.5, seeds: Seeds = 5, **model: Shift) -> None:
    """Show how the accuracy of CL and STOC changes with the number of pretraining steps."""


@_study("theory.stoc_studies:sample_size")
def samples(*, k: K = 10, seeds: Seeds = 5, **model: Shift) -> None:
    """Show how the four methods' accuracy changes with the number of unlabelled points."""


@_study("theory.stoc_studies:without_shift")
def no_shift(
    *,
    k: K = 10,
    labels: int = 100,
    unlabelled: Unlabelled = None,
    seeds: Seeds = 20,
    **model: Shift,
) -> None:
    """Compute the four methods' accuracy without shift, where the labels come from the target.

    Args:
        labels: The number of labelled target points.
    """


@_study("theory.theorems:margin_bound_study")
def margin_bound(*, k: K = 10, seeds: Seeds = 5, **model: Shift) -> None:
    """Compare the margin bound with the measured error of ERM and CL, without shift."""


@_study("relu_toy:relu_study")
def relu(*, scaled: bool = False, seeds: Seeds = 1, **model: Shift) -> None:
    """Train the methods with a small ReLU network as the encoder, both frozen and fine-tuned.

    Args:
        scaled: Standardise the columns first, as adapt does.
    """


@_study("theory.transfer:reference_settings")
def transfer(*, seeds: Seeds = 20) -> None:
    """Compare standard, adversarial and pseudo-label training for transfer, in five settings.

    It reports the error of the learned subspace (sin_theta) and the excess risk on the new task.
    """


@_study("theory.transfer:estimators")
def estimators(
    *,
    tasks: str = "30x0.5,30x2",
    l2: float | None = None,
    linf: float | None = None,
    unlabelled: int = 1_000,
    seeds: Seeds = 20,
    **parameters: Annotated[Any, TransferFlags],
) -> None:
    """Compare the same ways to train as transfer does, in a setting that you choose.

    Args:
        tasks: Groups of source tasks, as COUNTxNORM,COUNTxNORM. COUNT is the number of tasks, and
            NORM is the strength of their signal.
        l2: Also train against l2 attacks of this size.
        linf: Also train against l-infinity attacks of this size.
        unlabelled: The number of pseudo-labelled points per task.
    """


@_study("theory.transfer:limits")
def limits(*, seeds: Seeds = 20) -> None:
    """Show where adversarial training and pseudo-labels stop helping transfer."""


@_study("theory.transfer:rates")
def rates(*, seeds: Seeds = 20) -> None:
    """Show how the errors of transfer fall with more labels per task, and with more tasks."""
