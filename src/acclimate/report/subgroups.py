"""The table of `evaluate --by`, for the terminal and the report."""

from typing import Any

from acclimate.console import amount

_PERCENT, _SCORE = "{:.0%}".format, "{:.2f}".format
_COLUMNS = {
    "accuracy": ("Accuracy", _PERCENT),
    "mae": ("Error", amount),
    "commonest_accuracy": ("Always guessing", _PERCENT),
    "median_mae": ("Always guessing", amount),
    "recall": ("Recall", _PERCENT),
    "precision": ("Precision", _PERCENT),
    "auc": ("AUC", _SCORE),
    "bias": ("Bias", amount),
    "coverage": ("Coverage", _PERCENT),
}


def subgroup_table(by: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Its headers and rows."""
    main, *others = (key for key in _COLUMNS if key in by["groups"][0])
    title, form = _COLUMNS[main]
    rows = [
        [
            group["value"],
            f"{group['count']:,}",
            form(group[main]),
            " to ".join(map(form, group["interval"])),
            *("–" if group[key] is None else _COLUMNS[key][1](group[key]) for key in others),
        ]
        for group in by["groups"]
    ]
    return [by["column"], "Items", title, "95% interval", *(_COLUMNS[k][0] for k in others)], rows
