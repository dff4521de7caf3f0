"""The user's own model beside the delivered one, on a monitored batch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.tables import read_predictions
from acclimate.monitoring.examining import Examined
from acclimate.monitoring.history import Entry
from acclimate.runtime.wording import amount, counted
from acclimate.saved.loaded_run import LoadedRun
from acclimate.selection.own_model import disagreement
from acclimate.tasks.base import Task


def _known_predictions(loaded: LoadedRun, found: Examined, kept: Path) -> pd.DataFrame | None:
    """Those given with the batch before, or else those of an estimator that is not delivered."""
    if kept.exists():
        table = read_predictions(kept)
        return table if loaded.summary.classes else table.astype({"label": float})
    if not loaded.summary.own_estimator or loaded.delivered == "baseline":
        return None
    model = loaded.models["baseline"]
    return model.task.table(found.ids, model.on_features(found.sample.features["baseline"]), None)


def _score(task: Task, table: pd.DataFrame, given: Mapping[str, str]) -> float | None:
    labels = table["id"].map(given).to_numpy(object)
    return task.score_table(table, task.encode_stored(labels))


def with_own_model(
    entry: Entry,
    loaded: LoadedRun,
    found: Examined,
    theirs: pd.DataFrame | None,
    kept: Path,
    given: Mapping[str, str],
) -> Entry:
    """`theirs` has the columns of predictions.csv, and `given` the batch's labels by id."""
    if theirs is None and (theirs := _known_predictions(loaded, found, kept)) is None:
        return entry
    model, rule = loaded.models[loaded.delivered], loaded.summary.decision
    predictions = model.on_features(found.sample.features[loaded.delivered])
    ours = model.task.table(found.ids, predictions, None)
    theirs = theirs.set_axis(theirs["id"].astype(str)).loc[found.ids].assign(id=found.ids)
    differ, said = disagreement(theirs["label"].to_numpy(), ours["label"].to_numpy(), "the batch")
    facts: dict[str, Any] = {"disagreement": differ, "metric": rule.metric}
    facts |= {"score": None, "delivered_score": None}
    if (is_labelled := np.asarray(pd.Index(found.ids).isin(given))).any():
        own, delivered = (_score(model.task, one[is_labelled], given) for one in (theirs, ours))
        facts |= {"score": own, "delivered_score": delivered}
        if own is not None and delivered is not None:
            said += (
                f" By {counted(int(is_labelled.sum()), 'label')}, your model's {rule.metric} is "
                f"{amount(own)}, and acclimate's {amount(delivered)}."
            )
    return entry | {"own_model": facts, "reasons": [*entry["reasons"], said]}
