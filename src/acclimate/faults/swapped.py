"""Columns that hold each other's values."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use.

from acclimate.geometry.changes import distance
from acclimate.runs.summary import DataFault

MOST_SUSPECTS, MOST_COMPARED = 12, 200
BETTER, BETTER_IF_ALIKE = 3, 2
"""Swapping back must bring the columns this many times closer to what they were. Less will do if
they are then as close as chance allows."""

Columns = Mapping[str, pd.Series]


def _correlations(columns: Columns, names: list[str]) -> np.ndarray:
    """Spearman's, with a gap as the middle rank."""
    ranks = pd.DataFrame({name: columns[name] for name in names}).rank()
    scores = ((ranks - ranks.mean()) / ranks.std()).fillna(0).to_numpy()
    return scores.T @ scores / len(scores)


def _cycles(order: np.ndarray) -> set[frozenset[int]]:
    found = set()
    for start in range(len(order)):
        cycle = [start]
        while (following := int(order[cycle[-1]])) != start:
            cycle.append(following)
        found.add(frozenset(cycle))
    return {cycle for cycle in found if len(cycle) > 1}


def _faults(names: list[str], misfit: np.ndarray, chance: float) -> list[DataFault]:
    """`misfit[i, j]` is how unlike the batch's column i is to the known column j."""
    _, order = scipy.optimize.linear_sum_assignment(misfit)
    faults = []
    for cycle in map(sorted, _cycles(order)):
        own, crossed = misfit[cycle, cycle], misfit[cycle, order[cycle]]
        better = BETTER if crossed.max() > chance else BETTER_IF_ALIKE
        if own.min() > chance and own.sum() > better * crossed.sum():
            faults += [
                DataFault(
                    column=names[i],
                    kind="swapped",
                    detail=f"holds what {names[order[i]]!r} used to",
                )
                for i in cycle
            ]
    return faults


def _distances(known: Columns, batch: Columns, names: list[str]) -> np.ndarray:
    return np.array([[distance(known[j], batch[i]) for j in names] for i in names])


def _among_numbers(
    known: Columns, batch: Columns, own: Mapping[str, float], chance: float
) -> list[DataFault]:
    """Columns that are spread alike are still told apart by how they go with the others."""
    names = sorted(own, key=lambda name: -own[name])[:MOST_COMPARED]
    before, after = _correlations(known, names), _correlations(batch, names)
    moves = np.hypot([own[name] for name in names], np.sqrt(np.square(after - before).mean(1)))
    suspects = np.argsort(-moves)[:MOST_SUSPECTS]
    gaps = np.square(after[suspects, None] - before[None, suspects])
    places = np.arange(len(suspects))
    # A column goes perfectly with itself, whatever it holds.
    gaps[places, :, suspects] = gaps[:, places, suspects] = 0
    chosen = [names[place] for place in suspects]
    return _faults(
        chosen, np.hypot(_distances(known, batch, chosen), np.sqrt(gaps.mean(2))), chance
    )


def swapped(
    known: Columns, batch: Columns, distances: Mapping[str, float], chance: float
) -> list[DataFault]:
    """Among the columns in `distances`, which says how far each has moved."""
    numbers = {name: far for name, far in distances.items() if known[name].dtype.kind == "f"}
    others = sorted(distances.keys() - numbers.keys(), key=lambda name: (-distances[name], name))
    faults = _among_numbers(known, batch, numbers, chance) if len(numbers) > 1 else []
    if len(others := others[:MOST_SUSPECTS]) > 1:
        faults += _faults(others, _distances(known, batch, others), chance)
    return faults
