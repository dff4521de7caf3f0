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
Target = Annotated[Path, Argument(help="Unlabelled data from where the model will be used.")]
RunFolder = Annotated[Path, Argument(help="The folder of a finished run.")]
Labelled = Annotated[Path, Argument(help="Labelled data, in any form that adapt takes as SOURCE.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change one key of the recipe. May be repeated."),
]
Renamings = Annotated[
    list[str] | None,
    Option(metavar="OLD=NEW", help="Rename the class OLD to NEW in all inputs. May be repeated."),
]
Minutes = Annotated[float | None, Option(help="About how many minutes the run may take.")]
Seed = Annotated[int | None, Option(help="The random seed. It is 0 unless the recipe sets one.")]
FromScratch = Annotated[bool, Option("--from-scratch", help="Use no pretrained weights.")]
WhichModel = Annotated[
    str,
    Option(help="The model to use: delivered (the one that the run chose), adapted, or baseline."),
]
Probabilities = Annotated[
    bool, Option("--probabilities", help="Add each class's probability, in a column p_CLASS.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


class ReadingFlags:
    """How the inputs are read.

    Attributes:
        label_column: The column of a table that holds the labels.
        id_column: The column of a table that identifies each item. It is copied to the outputs.
        group_column: The column that gives each item's site, subject or batch. Models are then
            tested on groups that they were not trained on. It is not used as a feature.
        time_column: The column of dates or times. Models are then tested on later rows than they
            were trained on. If the ids in --id-column repeat, the rows of each id are instead read
            as one time series.
        weight_column: The column of the source that holds each row's sample weight.
        text_column: A column of a table that holds free text. May be repeated.
        drop: A column of a table that the model must not use. May be repeated.
        categorical: A column of a table to read as categories, even if it holds numbers. May be
            repeated.
        encoding: The text encoding of files that are not Unicode, such as cp1250. By default it is
            guessed.
        window: Cut continuous recordings into time series of this many steps.
        step: The number of steps from the start of one window to the start of the next. By default
            windows do not overlap.
        task: classification or regression. By default, labels are read as classes if they can be.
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
        backbone: The encoder, which turns each item into features: small-cnn, mlp, tf-idf, a timm
            model, a name on the Hugging Face Hub, or a local folder. Give several, as A,B,C, to try
            each on a sample and use the best. A+B joins two image encoders. With --network, it
            names the architecture that a file of weights is for.
        image_size: Resize images to a square with this many pixels on each side.
    """

    backbone: str | None = None
    image_size: int | None = None


class RuleFlags:
    """How predict, export and serve turn probabilities into decisions.

    Attributes:
        threshold: Predict the positive class when its probability is at least this.
        flag_share: Set the threshold so that this share of the run's target is predicted positive,
            such as 0.1 for 10%.
        min_recall: Set the threshold so that at least this share of the positive items in the
            run's target is found, such as 0.9.
        positive: The positive class, which the threshold is for. By default it is the run's, or
            the rarer of two classes.
        max_error: Mark each item as accept or review, so that at most this share of the accepted
            items is wrong, such as 0.05.
        estimate: Set --min-recall and --max-error from the model's confidence, even if the run has
            an audit. By default an audit's labels are used, which gives a statistical bound.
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
