"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

Source = Annotated[
    Path,
    typer.Argument(help="Labelled data: class folders, a CSV, TSV or Parquet table, or an .npz."),
]
Target = Annotated[Path, typer.Argument(help="Unlabelled data from where the model will run.")]
RunFolder = Annotated[Path, typer.Argument(help="The folder of a finished run.")]
Labelled = Annotated[Path, typer.Argument(help="Labelled data, in any form that SOURCE takes.")]
Backbone = Annotated[
    str | None,
    typer.Option(help="small-cnn, mlp, tf-idf, a timm model, a hub name, or a local folder."),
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
TimeColumn = Annotated[
    str | None, typer.Option(help="With --id-column: read a table as series, in this order.")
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
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. May be repeated."),
]
WhichModel = Annotated[str, typer.Option(help="delivered, adapted or baseline (source only).")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    from acclimate.recipe.schema import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def start_engine() -> None:
    from acclimate.runtime.process import tune_process

    tune_process()
