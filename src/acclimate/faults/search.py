"""Looking for every kind of fault in a batch's columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from acclimate.data.tables import listing
from acclimate.faults.rescaled import rescaled
from acclimate.faults.single import (
    LEAST_RESPELLED,
    emptied,
    renumbered,
    respelled,
    rows_like,
    stuck,
    usual_value,
)
from acclimate.faults.swapped import swapped
from acclimate.geometry.changes import SPREAD, chance_distance, distance, ks_distance
from acclimate.runs.summary import DataFault

FEWEST_ROWS = 10
NAMED = 5
MOSTLY = 0.9
ADVICE = (
    "That points to a broken feed, not a shift. Mend the feed first: a model adapted to a fault "
    "gets worse on sound data."
)
ADVICE_IF_LEFT_OUT = (
    "If the feed is broken, mend it and adapt again to use the column. If the column is filled in "
    "only after the outcome, the model is right to do without it."
)
COST_OF_A_FAULT = 0.25
"""A distance. A column that moved less than this from one domain is no fault against another."""

Columns = Mapping[str, pd.Series]


def _rows(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def _finite(cells: pd.Series) -> np.ndarray:
    values = cells.to_numpy(np.float64)
    return values[np.isfinite(values)]


def _flat_channels(known: Columns, batch: Columns) -> list[DataFault]:
    return [
        fault.changed(column=name.removesuffix(SPREAD), detail="is flat within every series")
        for name in known
        if name.endswith(SPREAD) and batch[name].max() == 0
        if (fault := stuck(name, known[name], batch[name]))
    ]


def _against(
    known: Columns, batch: Columns, distances: Mapping[str, float]
) -> dict[str, DataFault]:
    names = [name for name in known if not name.endswith(SPREAD)]
    varied = {name for name in names if batch[name].nunique() > 1}
    dead = [
        fault
        for name in names
        if name not in varied
        for test in (emptied, stuck)
        if (fault := test(name, known[name], batch[name]))
    ]
    renamed = [
        fault
        for name in names
        for test in [renumbered if known[name].dtype.kind == "f" else respelled]
        if distances[name] >= LEAST_RESPELLED and (fault := test(name, known[name], batch[name]))
    ]
    live = {name: distances[name] for name in names if name in varied and known[name].nunique() > 1}
    samples = {
        name: (_finite(known[name]), _finite(batch[name]))
        for name in live
        if known[name].dtype.kind == "f"
    }
    chance = chance_distance(_rows(known), _rows(batch))
    likeliest_first = [
        *dead,
        *_flat_channels(known, batch),
        *swapped(known, batch, live, chance),
        *renamed,
    ]
    far_moved = {name for name in names if distances[name] > max(chance, COST_OF_A_FAULT)}
    far_moved -= {fault.column for fault in likeliest_first}
    likeliest_first += rescaled(samples, [n for n in samples if live[n] > chance], far_moved)
    found: dict[str, DataFault] = {}
    for fault in likeliest_first:
        found.setdefault(fault.column, fault)
    return found


@dataclass(frozen=True)
class _Explanation:
    """A batch as one known domain, with some faults."""

    faults: dict[str, DataFault]
    distances: dict[str, float]
    chance: float

    @classmethod
    def of(cls, known: Columns, batch: Columns) -> "_Explanation":
        distances = {name: distance(known[name], batch[name]) for name in known}
        chance = chance_distance(_rows(known), _rows(batch))
        return cls(_against(known, batch, distances), distances, chance)

    @property
    def misfit(self) -> float:
        return sum(
            min(far, COST_OF_A_FAULT) if name.removesuffix(SPREAD) in self.faults else far
            for name, far in self.distances.items()
        )

    def is_sound(self, name: str) -> bool:
        return name not in self.faults and self.distances[name] <= self.chance


def _holds_known_values(name: str, known: Columns, batch: Columns) -> bool:
    """Return whether nearly all of a column's values occur in `known` just as they are."""
    values = _finite(batch[name])
    return bool(np.isin(values[values != 0], _finite(known[name])).mean() >= MOSTLY)


@dataclass(frozen=True)
class Subgroups:
    """Tells whether a batch is just those known rows that have one value in a column.

    A batch from one winter has one season, and its other columns are those of a winter too. A
    column that is stuck leaves the others as they were.
    """

    known: Columns
    batch: Columns

    @cached_property
    def _witnesses(self) -> dict[str, float]:
        """How far each column has moved. One that hardly varies may be stuck too, and is none."""
        return {
            name: distance(cells, self.batch[name])
            for name, cells in self.known.items()
            if self.batch[name].value_counts(True, dropna=False).max() < MOSTLY
        }

    def _distance_from_part(self, name: str, rows: np.ndarray) -> float:
        known, batch = self.known[name], self.batch[name]
        if known.dtype.kind == "f":  # Selecting from a Series costs more than the distance does.
            return ks_distance(known.to_numpy(np.float64)[rows], batch.to_numpy(np.float64))
        return distance(known[rows], batch)

    def resemblance(self, name: str, value: object) -> Literal["subgroup", "whole"] | None:
        """Return which rows the batch resembles: those with `value`, all, or None if unclear."""
        has_value = rows_like(self.known[name], value)
        if has_value.sum() < FEWEST_ROWS:
            return None
        if not (others := [one for one in self._witnesses if one != name]):
            return None
        from_all = np.array([self._witnesses[one] for one in others])
        from_part = np.array([self._distance_from_part(one, has_value) for one in others])
        clearest = np.abs(from_all - from_part).argmax()
        near, far = sorted((from_all[clearest], from_part[clearest]))
        if far - near <= chance_distance(has_value.sum(), _rows(self.batch)) or 2 * near >= far:
            return None
        return "whole" if near == from_all[clearest] else "subgroup"

    def explain(self, fault: DataFault) -> bool:
        """Return whether the batch could just be a part of what is known, such as one season."""
        if (name := fault.column) + SPREAD in self.known:
            return False
        if fault.kind == "stuck":
            return self.resemblance(name, usual_value(self.batch[name])) == "subgroup"
        return fault.kind == "rescaled" and _holds_known_values(name, self.known, self.batch)


def data_faults(batch: Columns, *known: Columns) -> list[DataFault]:
    """At most one for a column. Each of `known` holds a domain that the model is meant for.

    All are as `sampled_columns` gives them. The batch is held against the domain that explains it
    best. But a column may be empty or stuck, or have a unit, just as in another of them.
    """
    domains = [one for one in known if min(_rows(one), _rows(batch)) >= FEWEST_ROWS]
    if not domains:
        return []
    best, *others = sorted(
        (_Explanation.of(one, batch) for one in domains), key=lambda one: one.misfit
    )
    subgroups = [Subgroups(one, batch) for one in domains]
    return [
        fault
        for name, fault in best.faults.items()
        if fault.kind == "swapped" or not any(other.is_sound(name) for other in others)
        if not any(one.explain(fault) for one in subgroups)
    ]


def described(faults: Sequence[DataFault]) -> list[str]:
    """A sentence for each of the first few, and what to do."""
    sentences = list(map(str, faults[:NAMED]))
    if rest := [fault.column for fault in faults[NAMED:]]:
        sentences.append(f"Other columns look faulty too: {listing(rest)}.")
    advice = ADVICE_IF_LEFT_OUT if all(fault.left_out for fault in faults) else ADVICE
    return [*sentences, advice] if faults else []
