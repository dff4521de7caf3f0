"""The user's own predictions stay the ones to beat in an updated run."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.adapting.own_predictions import own_table, with_own
from acclimate.data.items import Items
from acclimate.data.own_predictions import read_own_predictions
from acclimate.data.reading_options import Reading
from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.runs.run import Run
from acclimate.runs.summary import Summary
from acclimate.runtime.progress import warn
from acclimate.saved.model_files import load_model
from acclimate.selection.own_model import UNKNOWN


def given_predictions(run: Run, given: Any, items: Items) -> tuple[pd.DataFrame, bool]:
    """As rows of predictions.csv, and whether they came with probabilities."""
    if run.summary().own_estimator:
        raise AcclimateError(
            f"{run.folder} holds your estimator, so it needs no --baseline-predictions."
        )
    model, reading = load_model(run.model_folder("delivered")), Reading.of_run(run.record())
    own = read_own_predictions(given, items, model.classes, reading).of(items)
    return own_table(own, items.ids.astype(str), model), own.probabilities is not None


def carried_predictions(
    old: Run, given: Any, target: Items | None, is_new: bool
) -> tuple[pd.DataFrame, bool] | None:
    """Those for the new run's target: the old run's, unless others are `given`."""
    if given is not None:
        if target is None:
            raise AcclimateError("--baseline-predictions are for the items of --target. Give it.")
        return given_predictions(old, given, target)
    if (own := old.summary().own_model) and is_new:
        warn(
            "Your model's predictions were for the old target, so the new run is not compared with "
            "it. Give those for the new one with --baseline-predictions."
        )
    elif own:
        table = read_predictions(old / "baseline_predictions.csv")
        if not old.summary().classes:
            table = table.assign(label=table["label"].astype(float), low=np.nan, high=np.nan)
        return table, own.has_probabilities
    return None


def against_predictions(
    summary: Summary, tables: dict[str, pd.DataFrame], has_probabilities: bool
) -> Summary:
    """As after `adapt`: they take the source-only model's role, and ours the other."""
    if not summary.cross_validated:
        estimates = summary.estimates | {"adapted": summary.estimates[summary.delivered]}
        summary = summary.changed(verdict="unsure", reasons=[UNKNOWN], estimates=estimates)
    models = {"baseline": "baseline", "adapted": summary.delivered_name}
    return with_own(summary.changed(delivered="adapted", models=models), has_probabilities, tables)
