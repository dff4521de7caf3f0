"""The options that several commands share, and how a function becomes a command."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_origin

from typer import Argument, Option

Source = Annotated[
    Path, Argument(help="Labelled data: class folders, a CSV, TSV or Parquet table, or an .npz.")
]
Target = Annotated[Path, Argument(help="Unlabelled data from where the model will run.")]
RunFolder = Annotated[Path, Argument(help="The folder of a finished run.")]
Labelled = Annotated[Path, Argument(help="Labelled data, in any form that SOURCE takes.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated."),
]
Renamings = Annotated[
    list[str] | None,
    Option(metavar="OLD=NEW", help="Read the class OLD as NEW everywhere. May be repeated."),
]
Minutes = Annotated[float | None, Option(help="Time budget.")]
Seed = Annotated[int | None, Option(help="Random seed; 0 unless the recipe sets one.")]
FromScratch = Annotated[bool, Option("--from-scratch", help="Use no pretrained weights.")]
WhichModel = Annotated[str, Option(help="delivered, adapted, or baseline (the model to beat).")]
Probabilities = Annotated[bool, Option("--probabilities", help="Add a column p_CLASS per class.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


class ReadingFlags:
    """How the inputs are read.

    Attributes:
        label_column: The column of a table that holds the labels.
        id_column: The column of a table that names each item in the outputs.
        group_column: The column that names each item's site, subject or batch. Not a feature.
        time_column: Validate on later rows than are learnt from. With an --id-column whose ids
            repeat, the rows of each id are read as one time series.
        weight_column: The column of the source that says how much each row counts.
        text_column: A column of a table that holds free text. May be repeated.
        drop: A column of a table not to learn from. May be repeated.
        categorical: A column of a table that holds categories, not amounts. May be repeated.
        encoding: Of files that are not Unicode, such as cp1250. Else guessed.
        window: Cut continuous recordings into series of this many steps.
        step: Start a window every so many steps. Else they do not overlap.
        task: classification or regression. Else labels are classes if they can be.
    """

    label_column: str = "label"
    id_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    weight_column: str | None = None
    text_column: list[str] | None = None
    drop: list[str] | None = None
    categorical: list[str] | None = None
    encoding: str | None = None
    window: int | None = None
    step: int | None = None
    task: str | None = None
    rename_label: Renamings = None


class EncoderFlags:
    """Which encoder is used.

    Attributes:
        backbone: small-cnn, mlp, tf-idf, a timm model, a hub name, or a local folder. Of several,
            as A,B,C, the one that suits a sample best is used. A+B joins two picture encoders.
            With --network, the architecture of a file of weights.
        image_size: Images are resized to this many pixels square.
    """

    backbone: str | None = None
    image_size: int | None = None


class RuleFlags:
    """How predict, export and serve turn probabilities into decisions.

    Attributes:
        threshold: Give the positive class from this probability on.
        flag_share: Use the threshold that flags this share of the run's target.
        min_recall: Use the threshold that finds this share of the positive class there.
        positive: The class to flag. Else the run's, or the rarer of two.
        max_error: Mark items accept or review, for this share of errors in the accepted.
        estimate: Estimate a recall or error that an audit would bound.
    """

    threshold: float | None = None
    flag_share: float | None = None
    min_recall: float | None = None
    positive: str | None = None
    max_error: float | None = None
    estimate: bool = False


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    from acclimate.training.recipe import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def as_command(function: Callable[..., None], *groups: type) -> Callable[..., None]:
    """Return `function` with the signature and the help that typer reads.

    Keyword-only parameters become options, and the others arguments. Each one's help comes from
    the docstring's "Args:", unless its annotation has one. A class of flags, which is given in
    `groups` or as `**flags: Annotated[Any, Group]`, adds an option for each of its attributes.
    """
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            groups = (*parameter.annotation.__metadata__, *groups)
        else:
            parameters.append(_with_help(parameter, function))
    for group in groups:
        for name, annotation in inspect.get_annotations(group).items():
            kind, default = inspect.Parameter.KEYWORD_ONLY, getattr(group, name)
            flag = inspect.Parameter(name, kind, default=default, annotation=annotation)
            parameters.append(_with_help(flag, group))

    def command(**given: Any) -> None:
        from acclimate.compute import tune_process

        tune_process()
        function(**given)

    command.__name__ = function.__name__
    command.__doc__ = (inspect.getdoc(function) or "").partition("\n\nArgs:")[0]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _with_help(parameter: inspect.Parameter, owner: object) -> inspect.Parameter:
    if get_origin(parameter.annotation) is Annotated:
        return parameter
    name = parameter.name
    entry = re.search(rf"^    {name}: (.*(?:\n {{8}}.*)*)", inspect.getdoc(owner) or "", re.M)
    text = " ".join(entry[1].split()) if entry else None
    # Typer would spell -k as --k, and give every switch a --no- twin.
    flag = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
    flags = [flag] if len(name) == 1 or parameter.annotation is bool else []
    is_option = parameter.kind is parameter.KEYWORD_ONLY
    info = Option(*flags, help=text) if is_option else Argument(help=text)
    return parameter.replace(annotation=Annotated[parameter.annotation, info])
