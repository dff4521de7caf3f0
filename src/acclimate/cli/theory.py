"""`acclimate theory`: parse a study's options, print its table and save its figure."""

import inspect
import json
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from acclimate.errors import AcclimateError

# NumPy, SciPy and matplotlib are imported inside the commands, to keep --help fast.
if TYPE_CHECKING:
    from acclimate.research.theory import ShiftModel
    from acclimate.research.theory.study import Study

app = typer.Typer(
    help="Study the two papers' Gaussian models. Each command prints a table and saves a figure.",
    no_args_is_help=True,
)

SHIFT = "Contrastive learning and self-training (Garg et al.)"
TRANSFER = "Adversarial training and transfer (Deng et al.)"
FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
MOST_TASKS = 100_000


class Swept(StrEnum):
    MARGIN = "margin"
    NOISE = "noise"
    K = "k"
    KAPPA = "kappa"


def _check_figure_path(path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in FIGURE_SUFFIXES:
        raise AcclimateError(f"Cannot save a figure as {path}. End --out in .png, .pdf or .svg.")
    return path


K = Annotated[int, typer.Option("-k", help="Contrastive features.")]
KOrAll = Annotated[int | None, typer.Option("-k", help="Contrastive features.", show_default="all")]
Kappa = Annotated[float, typer.Option(help="Weight of the whitening penalty.")]
Unlabelled = Annotated[
    int | None, typer.Option(help="Unlabelled points per domain.", show_default="the population")
]
Seed = Annotated[int, typer.Option(help="Seed of the samples.")]
Seeds = Annotated[int, typer.Option(help="Number of seeds to average over.")]
Out = Annotated[
    Path | None,
    typer.Option(
        help="The figure: a .png, .pdf or .svg file.",
        show_default="theory-STUDY.png",
        callback=_check_figure_path,
    ),
]
Json = Annotated[
    bool, typer.Option("--json", help="Print one JSON object; save a figure only if --out is set.")
]


def _shift_model(
    gamma: Annotated[float, typer.Option(help="Margin of the invariant feature.")] = 0.5,
    sigma_sp: Annotated[
        float, typer.Option(help="Standard deviation of the target's spurious part.")
    ] = 1.0,
    sigma_in_sq: Annotated[
        float, typer.Option(help="Variance of the noise in the invariant part.")
    ] = 0.05,
    d_in: Annotated[int, typer.Option(help="Invariant dimensions.")] = 5,
    d_sp: Annotated[int, typer.Option(help="Spurious dimensions.")] = 20,
) -> "ShiftModel":
    """The defaults are Example 1 of Garg et al."""
    from acclimate.research.theory import ShiftModel

    return ShiftModel(gamma=gamma, sigma_sp=sigma_sp, sigma_in_sq=sigma_in_sq, d_in=d_in, d_sp=d_sp)


def _study(panel: str, one_row: bool = False) -> Callable[[Callable[..., "Study"]], None]:
    """Make a command of a function that returns a study, and give it --out and --json.

    A parameter named `model` stands for the options of `_shift_model`. With `one_row`, the JSON
    object is the study's only row.
    """

    def register(make: Callable[..., "Study"]) -> None:
        name, own = make.__name__.replace("_", "-"), dict(inspect.signature(make).parameters)
        shared = inspect.signature(_shift_model).parameters if own.pop("model", None) else {}

        def command(out: Out = None, as_json: Json = False, **given: Any) -> None:
            if shared:
                given["model"] = _shift_model(**{key: given.pop(key) for key in shared})
            study, title = make(**given), f"{name}-{given['over']}" if "over" in given else name
            _report(study, title, out, as_json, dict(study.rows[0]) if one_row else None)

        *output, _ = inspect.signature(command).parameters.values()
        options = [
            p.replace(kind=p.KEYWORD_ONLY) for p in (*shared.values(), *own.values(), *output)
        ]
        command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
        command.__annotations__ = {option.name: option.annotation for option in options}
        app.command(name, help=make.__doc__, rich_help_panel=panel)(command)

    return register


@_study(SHIFT, one_row=True)
def stoc(
    model: "ShiftModel",
    k: KOrAll = None,
    kappa: Annotated[
        float | None,
        typer.Option(help="Weight of the whitening penalty.", show_default="a hard constraint"),
    ] = None,
    labels: Annotated[
        int | None, typer.Option(help="Labelled source points.", show_default="the population")
    ] = None,
    unlabelled: Unlabelled = None,
    step_size: Annotated[float, typer.Option(help="Step size of self-training.")] = 0.1,
    steps: Annotated[int, typer.Option(help="Steps of self-training.")] = 2_000,
    seed: Seed = 0,
) -> "Study":
    """Target accuracy of ERM, ST, CL and STOC under shift."""
    from acclimate.research.theory import Training
    from acclimate.research.theory.stoc_studies import with_shift

    training = Training(
        k=k, kappa=kappa, labels=labels, unlabelled=unlabelled, step_size=step_size, steps=steps
    )
    return with_shift(model, training, seed)


@_study(SHIFT)
def features(
    model: "ShiftModel",
    k: K = 10,
    kappa: Kappa = 0.5,
    unlabelled: Annotated[int, typer.Option(help="Points per domain in the sample.")] = 20_000,
    seed: Seed = 0,
) -> "Study":
    """The Barlow Twins solution: constrained, regularised and from a sample."""
    from acclimate.research.theory.stoc_studies import barlow_twins_solution

    return barlow_twins_solution(model, k, kappa, unlabelled, seed)


@_study(SHIFT)
def theorems(
    model: "ShiftModel",
    k: KOrAll = None,
) -> "Study":
    """The theorems' formulas beside measured values."""
    from acclimate.research.theory import stoc_studies as features

    return features.theorems(model, k)


@_study(SHIFT)
def sweep(
    over: Annotated[Swept, typer.Argument(help="What to vary. Its own option is then ignored.")],
    model: "ShiftModel",
    k: KOrAll = None,
) -> "Study":
    """Accuracy against the margin, the spurious noise, k or the regulariser."""
    from acclimate.research.theory import stoc_studies as sweeps

    match over:
        case Swept.MARGIN:
            return sweeps.margin(model, k)
        case Swept.NOISE:
            return sweeps.noise(model, k)
        case Swept.K:
            return sweeps.feature_count(model)
        case Swept.KAPPA:
            return sweeps.regulariser(model, k)


@_study(SHIFT)
def pretraining(
    model: "ShiftModel",
    k: K = 10,
    kappa: Kappa = 0.5,
    seeds: Seeds = 5,
) -> "Study":
    """CL and STOC against the progress of pretraining by gradient descent."""
    from acclimate.research.theory import stoc_studies as sweeps

    return sweeps.pretraining(model, k, kappa, seeds)


@_study(SHIFT)
def samples(
    model: "ShiftModel",
    k: K = 10,
    seeds: Seeds = 5,
) -> "Study":
    """The four methods from finite samples, against the number of unlabelled points."""
    from acclimate.research.theory import stoc_studies as sweeps

    return sweeps.sample_size(model, k, seeds)


@_study(SHIFT)
def no_shift(
    model: "ShiftModel",
    k: K = 10,
    labels: Annotated[int, typer.Option(help="Labelled target points.")] = 100,
    unlabelled: Unlabelled = None,
    seeds: Seeds = 20,
) -> "Study":
    """The four methods when the labels come from the target itself."""
    from acclimate.research.theory import Training
    from acclimate.research.theory.stoc_studies import without_shift

    training = Training(k=k, labels=labels, unlabelled=unlabelled)
    return without_shift(model, training, seeds)


@_study(SHIFT)
def margin_bound(
    model: "ShiftModel",
    k: K = 10,
    seeds: Seeds = 5,
) -> "Study":
    """The margin bound beside the measured error of ERM and CL, without shift."""
    from acclimate.research.theory.stoc_studies import margin_bounds

    return margin_bounds(model, k, seeds)


@_study(SHIFT)
def relu(
    model: "ShiftModel",
    scaled: Annotated[
        bool, typer.Option("--scaled", help="Scale the columns first, as adapt does.")
    ] = False,
    seeds: Seeds = 1,
) -> "Study":
    """The methods with a ReLU encoder, frozen and fine-tuned, on the table pipeline."""
    from acclimate.research.relu_toy import relu_study

    return relu_study(model, scaled, seeds)


@_study(TRANSFER)
def transfer(seeds: Seeds = 20) -> "Study":
    """Subspace error and excess risk of the estimators in five settings."""
    from acclimate.research.theory.transfer_studies import reference_settings

    return reference_settings(seeds)


@_study(TRANSFER)
def estimators(
    p: Annotated[int, typer.Option("-p", help="Input dimension.")] = 100,
    r: Annotated[int, typer.Option("-r", help="Dimension of the shared subspace.")] = 3,
    n: Annotated[int, typer.Option("-n", help="Labels per source task.")] = 50,
    tasks: Annotated[
        str, typer.Option(help="Groups of source tasks, as COUNTxNORM,COUNTxNORM.")
    ] = "30x0.5,30x2",
    sparsity: Annotated[
        int | None, typer.Option(help="Coordinates that carry signal.", show_default="all")
    ] = None,
    target_labels: Annotated[int, typer.Option(help="Labels on the target task.")] = 100,
    l2: Annotated[float | None, typer.Option(help="Add l2 training at this epsilon.")] = None,
    linf: Annotated[
        float | None, typer.Option(help="Add l-infinity training at this epsilon.")
    ] = None,
    unlabelled: Annotated[int, typer.Option(help="Pseudo-labelled points per task.")] = 1_000,
    seeds: Seeds = 20,
) -> "Study":
    """The estimators on a model of your own."""
    from acclimate.research.theory import TransferModel
    from acclimate.research.theory import transfer_studies as transfer

    model = TransferModel(
        p=p, r=r, n=n, norms=_parse_norms(tasks), sparsity=sparsity, target_labels=target_labels
    )
    return transfer.estimators(model, l2, linf, unlabelled, seeds)


@_study(TRANSFER)
def limits(seeds: Seeds = 20) -> "Study":
    """Subspace error against epsilon and the unlabelled count: where each estimator fails."""
    from acclimate.research.theory import transfer_studies as transfer

    return transfer.limits(seeds)


@_study(TRANSFER)
def rates(seeds: Seeds = 20) -> "Study":
    """How the errors fall with labels per task and with the number of tasks."""
    from acclimate.research.theory import transfer_studies as transfer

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


def _report(study: "Study", name: str, out: Path | None, as_json: bool, content: object) -> None:
    """Print the study and save its figure. `content` replaces the usual JSON object."""
    if as_json:
        typer.echo(json.dumps(content or study.to_json()))
    else:
        _print_table(study)
        out = out or Path(f"theory-{name}.png")
    for note in study.notes:
        typer.echo(note, err=as_json)
    if out is not None:
        from acclimate.research.theory.figure import save_figure

        save_figure(study, out)
        typer.echo(f"Saved {out}", err=True)


def _print_table(study: "Study") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, cell in study.rows[0].items():
        table.add_column(name, justify="left" if isinstance(cell, str) else "right")
    for row in study.text_rows():
        table.add_row(*row)
    typer.echo(f"{study.title}\n")
    # A fixed width, because a narrow terminal would otherwise split numbers across lines.
    Console(width=120, markup=False, highlight=False).print(table)
    typer.echo()
