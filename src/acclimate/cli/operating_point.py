"""The flags with which predict, export and serve turn probabilities into decisions."""

from typing import Annotated, Any

import typer

from acclimate.cli.options import flag_group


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
