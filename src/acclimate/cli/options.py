"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

# Arguments and options that several commands share.

Source = Annotated[
    Path,
    typer.Argument(help="Labelled data: class folders, a CSV, TSV or Parquet table, or an .npz."),
]
Target = Annotated[Path, typer.Argument(help="Unlabelled data from where the model will run.")]
RunFolder = Annotated[Path, typer.Argument(help="The folder of a finished run.")]
Labelled = Annotated[Path, typer.Argument(help="Labelled data, in any form that SOURCE takes.")]
Backbone = Annotated[
    str | None,
    typer.Option(
        help="small-cnn, mlp, tf-idf, a timm model, a hub name, or a local folder. "
        "Of several, as A,B,C, the one that suits a sample best is used."
    ),
]
FromScratch = Annotated[bool, typer.Option("--from-scratch", help="Use no pretrained weights.")]
ImageSize = Annotated[
    int | None, typer.Option(help="Images are resized to this many pixels square.")
]
Minutes = Annotated[float | None, typer.Option(help="Time budget.")]
Seed = Annotated[int | None, typer.Option(help="Random seed; 0 unless the recipe sets one.")]
Devices = Annotated[int, typer.Option(help="GPUs, or CPU processes, to train on.")]
LabelColumn = Annotated[str, typer.Option(help="The column of a table that holds the labels.")]
IdColumn = Annotated[
    str | None, typer.Option(help="The column of a table that names each item in the outputs.")
]
GroupColumn = Annotated[
    str | None,
    typer.Option(help="The column that names each item's site, subject or batch. Not a feature."),
]
TimeColumn = Annotated[
    str | None,
    typer.Option(help="Validate on later rows than are learnt from. With --id-column: series."),
]
WeightColumn = Annotated[
    str | None,
    typer.Option(help="The column of the source that says how much each row counts."),
]
RenameLabel = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Read the class OLD as NEW everywhere. May be repeated."),
]
TextColumns = Annotated[
    list[str] | None,
    typer.Option(help="A column of a table that holds free text. May be repeated."),
]
Drop = Annotated[
    list[str] | None, typer.Option(help="A column of a table not to learn from. May be repeated.")
]
Categorical = Annotated[
    list[str] | None,
    typer.Option(help="A column of a table that holds categories, not amounts. May be repeated."),
]
Encoding = Annotated[
    str | None, typer.Option(help="Of files that are not Unicode, such as cp1250. Else guessed.")
]
Window = Annotated[
    int | None, typer.Option(help="Cut continuous recordings into series of this many steps.")
]
Step = Annotated[
    int | None, typer.Option(help="Start a window every so many steps. Else they do not overlap.")
]
Task = Annotated[
    str | None,
    typer.Option(help="classification or regression. Else labels are classes if they can be."),
]
READING = {
    "label_column": LabelColumn,
    "id_column": IdColumn,
    "group_column": GroupColumn,
    "time_column": TimeColumn,
    "weight_column": WeightColumn,
    "text_column": TextColumns,
    "drop": Drop,
    "categorical": Categorical,
    "encoding": Encoding,
    "window": Window,
    "step": Step,
    "task": Task,
    "rename_label": RenameLabel,
}
Reading = dict[str, Any]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated."),
]
WhichModel = Annotated[str, typer.Option(help="delivered, adapted or baseline (source only).")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


Command = Callable[..., None]


def flag_group(
    group: str, flags: dict[str, Any], defaults: dict[str, Any]
) -> Callable[[Command], Command]:
    """Puts `flags` in the place of a command's parameter `group`, which gets them all."""
    kind = inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter(name, kind, default=defaults.get(name), annotation=flag)
        for name, flag in flags.items()
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**given: Any) -> None:
            values = {name: given.pop(name) for name in flags}
            command(**given, **{group: values})

        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += added if parameter.name == group else [parameter.replace(kind=kind)]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {flag.name: flag.annotation for flag in parameters}
        return with_flags

    return decorate


reads_inputs = flag_group("reading", READING, {"label_column": "label"})


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    from acclimate.training.recipe import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def start_engine() -> None:
    from acclimate.compute import tune_process

    tune_process()


# The flags with which predict, export and serve turn probabilities into decisions.


def _share(text: str) -> Any:
    return Annotated[float | None, typer.Option(help=text)]


RULE = {
    "threshold": _share("Give the positive class from this probability on."),
    "flag_share": _share("Use the threshold that flags this share of the run's target."),
    "min_recall": _share("Use the threshold that finds this share of the positive class there."),
    "positive": Annotated[
        str | None, typer.Option(help="The class to flag. Else the run's, or the rarer of two.")
    ],
    "max_error": _share("Mark items accept or review, for this share of errors in the accepted."),
    "estimate": Annotated[
        bool,
        typer.Option("--estimate", help="Estimate a recall or error that an audit would bound."),
    ],
}
Probabilities = Annotated[
    bool, typer.Option("--probabilities", help="Add a column p_CLASS for each class.")
]
sets_operating_point = flag_group("rule", RULE, {"estimate": False})
