"""Scoring a model on labelled items. Nothing here ever feeds back into training."""

from typing import Any

from acclimate.data.items import Items
from acclimate.models.model import Model
from acclimate.predicting.prediction import predictions_of


def score(
    model: Model, items: Items, metric: str | None = None, positive: object = None
) -> dict[str, Any]:
    results = predictions_of(model, items)
    readable = items if len(results.positions) == len(items) else items.select(results.positions)
    return model.task.evaluate(results.values, readable, metric, positive)
