"""What a stored run's baseline predicts, whichever model that is.

For the run's own target, baseline_predictions.csv always has the answer. For other items it is the
run's "baseline" model, unless that model lives elsewhere and the user must give its predictions.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.data.tables import read_predictions
from acclimate.data.user_predictions import UserPredictions, read_user_predictions
from acclimate.errors import AcclimateError
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.evaluation import user_table
from acclimate.store.model_files import load_task
from acclimate.store.run import Run
from acclimate.store.summary import Role


def stored_predictions(run: Run, role: Role) -> pd.DataFrame:
    """Return a model's rows for the run's target. The baseline stands in for a missing one."""
    summary = run.summary()
    role = role if role in summary.models else "baseline"
    table = read_predictions(run / f"{role}_predictions.csv")
    # The user's predictions of a number have no intervals, which leaves those cells blank.
    numbers = [] if summary.classes else ["label", "low", "high"]
    return table.assign(**{name: table[name].replace("", np.nan).astype(float) for name in numbers})


@dataclass(frozen=True)
class GivenPredictions:
    """The predictions of a model that lives elsewhere, as rows of predictions.csv."""

    table: pd.DataFrame
    has_probabilities: bool

    @classmethod
    def of(cls, given: UserPredictions, task: Task) -> Self:
        table = user_table(task, given.ids.to_numpy(), given.labels, given.probabilities)
        return cls(table, given.probabilities is not None)

    @classmethod
    def read(cls, run: Run, given: Any, items: Items) -> Self:
        """Read what --baseline-predictions gives for new `items` of a finished run."""
        if run.summary().own_estimator:
            raise AcclimateError(
                f"{run.folder} holds your estimator, so it needs no --baseline-predictions."
            )
        task, reading = load_task(run.model_folder("delivered")), Reading.of_run(run.record())
        return cls.of(read_user_predictions(given, items, task.classes, reading).of(items), task)

    def rows(self, ids: np.ndarray) -> pd.DataFrame:
        return self.table.set_index("id").loc[ids.astype(str)].reset_index()
