"""Scoring a model on labelled items, also by subgroup and under attack.

These scores are never used for training.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import track
from acclimate.data.items import Items, blocks
from acclimate.data.labels import natural_order
from acclimate.data.numbers import read_numbers
from acclimate.data.splitters import BLANK, group_names
from acclimate.data.tables import find_column
from acclimate.errors import AcclimateError
from acclimate.modalities.prediction import predictions_of, readable_blocks
from acclimate.modalities.reading import reader_of
from acclimate.models.model import Model
from acclimate.models.tasks.evaluation import evaluate

MOST_VALUES, MOST_NUMBERS, BANDS = 40, 12, 4
OTHERS = "(others)"


def column_of(items: Items, name: str) -> pd.Series | None:
    """Return the column of that name: a feature, or one that was set aside."""
    for table in (items.content, items.metadata.aside):
        if isinstance(table, pd.DataFrame) and (found := find_column(table, name)) is not None:
            return table[found] if len(table) == len(items) else None
    return None


def _subgroups(cells: pd.Series) -> dict[str, np.ndarray]:
    """Return a mask for each subgroup.

    A column with many different numbers is cut into quartiles. Rare values share one subgroup.
    """
    names, numbers = pd.Series(group_names(cells)), read_numbers(cells)
    if names.nunique() > MOST_NUMBERS and not numbers.is_word.any():
        values = pd.Series(numbers.values).replace([np.inf, -np.inf], np.nan)
        bands = values.groupby(pd.qcut(values, BANDS, duplicates="drop"), observed=True)
        masks = {
            f"{band.min():.6g} to {band.max():.6g}": values.between(band.min(), band.max())
            for _, band in bands
        } | {BLANK: values.isna()}
    else:
        common = sorted(names.value_counts().index[:MOST_VALUES], key=natural_order)
        masks = {name: names == name for name in common} | {OTHERS: ~names.isin(common)}
    return {name: mask.to_numpy() for name, mask in masks.items() if mask.any()}


def score(
    model: Model,
    items: Items,
    metric: str | None = None,
    positive: object = None,
    by: pd.Series | None = None,
) -> dict[str, Any]:
    """Return what `evaluate` prints. `by` has a cell for each item, which names its subgroup."""
    results = predictions_of(model, items)
    readable = items if len(results.positions) == len(items) else items.select(results.positions)
    groups = None if by is None else (str(by.name), _subgroups(by.iloc[results.positions]))
    return evaluate(model.task, results.values, readable, metric, positive, groups)


def attacked(
    model: Model, items: Items, attack: str | None, epsilon: float | None
) -> dict[str, Any]:
    """Check the options of an attack, and return what it adds to the scores."""
    if attack is None or epsilon is None:
        raise AcclimateError("--attack and --epsilon go together, as in --attack l2 --epsilon 0.5.")
    if not 0 <= epsilon < math.inf:
        raise AcclimateError(f"--epsilon must be zero or more, not {epsilon:g}.")
    if attack == "linf" and epsilon > 1:
        raise AcclimateError(
            f"--epsilon is for pixels from 0 to 1. For {epsilon:g}/255, give {epsilon / 255:.4f}."
        )
    if not model.layout.attackable:
        called = reader_of(model.layout.kind).called
        raise AcclimateError(f"Attacks work on pixels, but this run's model takes {called}.")
    robust = robust_accuracy(model, items, attack, epsilon)
    return {"robust_accuracy": robust, "attack": attack, "epsilon": epsilon}


def robust_accuracy(model: Model, items: Items, norm: Any, epsilon: float) -> float:
    """Return the share of the items that are still classified correctly under a PGD attack."""
    import torch

    from acclimate.models.networks.embedder import as_network
    from acclimate.models.networks.hardware import seeded
    from acclimate.training.attacks import is_robust

    truth = model.task.encode(items)
    network, held, total = as_network(model), 0, 0
    with seeded("attack", device=network.device), track("Attacking", len(items)) as done:
        for block in readable_blocks(model, items):
            labels = truth[block.positions]
            known = np.flatnonzero(labels >= 0)
            for part in blocks(len(known), model.layout.batch_size(network.device)):
                inputs = network.to_inputs(block.take(known[part]))
                wanted = torch.from_numpy(labels[known[part]]).to(network.device)
                held += int(is_robust(network, inputs, wanted, epsilon, norm).sum())
            total += len(labels)
            done(total)
    return held / total
