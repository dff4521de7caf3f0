"""Faults that show in a column by itself: emptied, stuck and respelled."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use.
from scipy.special import bdtrc

from acclimate.data.changes import SPREAD, chance_distance, distance, ks_distance, spelling_key
from acclimate.data.tables import listing
from acclimate.store.summary import DataFault

# Faults that show in a column by itself: emptied, stuck and respelled.

CHANCE = 1e-4
"""What a sound column would do more often than this is no fault."""
USUAL = 0.9
"""A column that is this often empty, or holds one value, may be so throughout at another site."""
MANY_GAPS = 0.2
LEAST_RESPELLED, ALL_RESPELLED = 0.1, 0.98
FEW_CATEGORIES, ALIKE_SHARES = 12, 0.1


def _is_unlikely(share: float, count: int) -> bool:
    return share <= USUAL and share**count < CHANCE


def _comes_in_runs(cells: pd.Series) -> bool:
    """Such as a month in rows that are in order of time. A batch may well lie within one run."""
    codes = pd.factorize(cells.dropna())[0]
    if_shuffled = 1 - np.square(np.bincount(codes) / len(codes)).sum()
    return bool(np.mean(codes[1:] != codes[:-1]) < 0.1 * if_shuffled)


def _share(cells: pd.Series, value: object) -> float:
    """Never 0, since a small sample rules nothing out."""
    return float(((cells == value).sum() + 1) / (len(cells) + 2))


def usual_value(cells: pd.Series) -> object:
    """Return the commonest value, or a gap if there is nothing else."""
    return cells.value_counts().idxmax() if cells.count() else np.nan


def rows_like(cells: pd.Series, value: object) -> np.ndarray:
    """Return a mask of the cells that hold `value`, which may be a gap."""
    return np.asarray(cells.isna() if pd.isna(value) else cells.astype(object) == value)


def emptied(name: str, known: pd.Series, batch: pd.Series) -> DataFault | None:
    """Of a text or a date only its presence is recorded, and losing many is a fault too."""
    gaps, usual = batch.isna().mean(), _share(known.isna(), True)
    if gaps == 1 and _is_unlikely(usual, len(batch)):
        detail = "has no values"
    elif known.nunique() == 1 and known.dtype.kind != "f" and gaps - usual >= MANY_GAPS:
        if bdtrc(batch.isna().sum() - 1, len(batch), usual) > CHANCE:
            return None
        detail = f"is empty in {gaps:.0%} of the items"
    else:
        return None
    filled = f"{detail}, and was {known.notna().mean():.0%} filled"
    return DataFault(column=name, kind="emptied", detail=filled)


def stuck(name: str, known: pd.Series, batch: pd.Series) -> DataFault | None:
    if batch.nunique() != 1:
        return None
    known, batch = known.dropna(), batch.dropna()
    if known.nunique() < 2 or _comes_in_runs(known):
        return None
    value = batch.iloc[0]
    if isinstance(value, str):
        share, shown = _share(known.map(spelling_key), spelling_key(value)), repr(value)
    else:
        share, shown = _share(known, value), f"{value:g}"
    commonest = known.value_counts(normalize=True).max()
    if not _is_unlikely(share, len(batch)) or commonest ** (len(batch) - 1) > CHANCE > share:
        return None
    return DataFault(column=name, kind="stuck", detail=f"is always {shown}, and used to vary")


def _resembles(old: str, new: str) -> bool:
    """code_18 and 18, or Male and M, but not soil_1 and soil_10."""
    numbers = [[int(run) for run in re.findall(r"\d+", text)] for text in (old, new)]
    short, long = sorted(
        (re.sub(r"[\W\d_]", "", spelling_key(text)) for text in (old, new)), key=len
    )
    is_part = long.startswith(short) or long.endswith(short)
    if all(numbers):
        return numbers[0] == numbers[1] and is_part
    return bool(short) and is_part


def _have_one_profile(before: pd.Series, after: pd.Series) -> bool:
    """Whether the shares match in their order, as they do if only the names changed."""
    common = min(len(before), len(after))
    return bool(1 - np.minimum(before.values[:common], after.values[:common]).sum() < ALIKE_SHARES)


def respelled(name: str, known: pd.Series, batch: pd.Series) -> DataFault | None:
    if batch.count() < 2:
        return None
    before, after = (cells.value_counts(normalize=True) for cells in (known, batch))
    listed, present = set(map(spelling_key, before.index)), after[after > 0]
    new = present[[spelling_key(value) not in listed for value in present.index]]
    if new.sum() < LEAST_RESPELLED or not known.count():
        return None
    kept, before = set(map(spelling_key, present.index)), before[before > 0]
    gone = before[[spelling_key(value) not in kept for value in before.index]]
    if not _is_unlikely(max(1 - gone.sum(), 1 / known.count()), batch.count()):
        return None
    olds = {
        value: next((old for old in gone.index[:200] if _resembles(old, value)), None)
        for value in new.index[:200]
    }
    matched = [value for value, old in olds.items() if old is not None]
    if new[matched].sum() >= max(LEAST_RESPELLED, new.sum() / 2):
        return DataFault(
            column=name,
            kind="respelled",
            detail=f"has {matched[0]!r} where it had {olds[matched[0]]!r}",
        )
    if new.sum() < ALL_RESPELLED or len(before) < 2 or _comes_in_runs(known):
        return None
    if len(before) > FEW_CATEGORIES and not _have_one_profile(before, present):
        return None  # Other towns or other products, which is a shift.
    detail = f"has only new values, such as {new.index[0]!r}, where it had {gone.index[0]!r}"
    return DataFault(column=name, kind="respelled", detail=detail)


def renumbered(name: str, known: pd.Series, batch: pd.Series) -> DataFault | None:
    """Codes that count from 1 where they counted from 0, or the other way round."""
    before, after = (np.unique(cells.dropna()) for cells in (known, batch))
    if not 1 < len(before) == len(after) <= FEW_CATEGORIES or {before[0], after[0]} != {0, 1}:
        return None
    shares = (cells.value_counts(normalize=True).sort_index() for cells in (known, batch))
    if np.ptp(after - before) or not _have_one_profile(*shares):
        return None
    detail = f"counts from {after[0]:g} where it counted from {before[0]:g}"
    return DataFault(column=name, kind="respelled", detail=detail)


# Columns that came in another unit.
#
# Real shifts rescale columns too: moving a vibration sensor changes some by a factor of nine. So a
# factor is a fault only if it is far beyond what the other columns did, or if it is that of two
# common units while the other columns stood still or the values left their range altogether. A
# change of season can scale a temperature as a unit would, but it moves other columns too.

LARGE, BEYOND_THE_REST, SAME_FACTOR = np.log(6), 2, np.log(1.5)
FEWEST_VALUES = 10
MOST_MOVED = 10
"""Among more columns than this that moved, some would match a conversion by chance."""
DECILES = np.linspace(0.1, 0.9, 9)
CONVERSIONS = {
    ("miles", "km"): (1.609, 0),
    ("kg", "lb"): (2.205, 0),
    ("inches", "cm"): (2.54, 0),
    ("metres", "feet"): (3.281, 0),
    ("m/s", "km/h"): (3.6, 0),
    ("kcal", "kJ"): (4.184, 0),
    ("°C", "°F"): (1.8, 32),
    ("°C", "K"): (1, 273.15),
}
"""The factor and offset from the first unit to the second. Larger factors need no list."""

Samples = Mapping[str, tuple[np.ndarray, np.ndarray]]
"""For each column of numbers, its known values and the batch's, without gaps."""


def _deciles(values: np.ndarray) -> np.ndarray:
    return np.sort(values)[(DECILES * len(values)).astype(int)]


def _log_factor(known: np.ndarray, batch: np.ndarray) -> tuple[float, bool] | None:
    """And whether the values kept their proportions, which adding to them would not."""
    sizes = [np.log(np.abs(values[values != 0])) for values in (known, batch)]
    if min(map(len, sizes)) < FEWEST_VALUES:
        return None
    before, after = map(_deciles, sizes)
    narrow, wide = sorted((np.ptp(before), np.ptp(after)))
    return float(np.median(after - before)), bool(wide < 2 * narrow + 1)


def _large_factors(samples: Samples) -> dict[str, float]:
    """From the largest down, so that one fault does not hide a smaller one."""
    found = {name: one for name, pair in samples.items() if (one := _log_factor(*pair))}
    logs = {name: log for name, (log, _) in found.items()}
    factors: dict[str, float] = {}
    for name in sorted(logs, key=lambda name: -abs(logs[name])):
        log, kept_proportions = found[name]
        if abs(log) < LARGE or not kept_proportions:
            continue
        rest = [
            abs(far)
            for other, far in logs.items()
            if abs(far - log) > SAME_FACTOR and other not in factors and found[other][1]
        ]
        if abs(log) >= BEYOND_THE_REST * max(rest, default=0):
            factors[name] = float(np.exp(log))
    return factors


def _conversion(known: np.ndarray, batch: np.ndarray) -> tuple[str, str] | None:
    """The units between which the batch is converted back to look just as it did."""
    ways = {units: (1 / by, -plus / by) for units, (by, plus) in CONVERSIONS.items()}
    ways |= {(second, first): way for (first, second), way in CONVERSIONS.items()}
    before, after = _deciles(known), _deciles(batch)
    best = min(ways, key=lambda units: np.abs(np.polyval(ways[units], after) - before).sum())
    bound = min(chance_distance(len(known), len(batch)), ks_distance(known, batch) / 3)
    return best if ks_distance(known, np.polyval(ways[best], batch)) <= bound else None


def rescaled(samples: Samples, moved: list[str], far_moved: set[str]) -> list[DataFault]:
    """Find the columns whose unit changed.

    `moved` names the columns of numbers that differ by more than chance. `far_moved` names the
    columns of any type that differ by much.
    """
    details = {
        name: f"is about {float(f'{max(factor, 1 / factor):.2g}'):,.10g} times "
        f"{'larger' if factor > 1 else 'smaller'}, as in another unit"
        for name, factor in _large_factors(samples).items()
        if name in moved
    }
    if len(moved) <= MOST_MOVED:
        tried = {name: _conversion(*samples[name]) for name in moved if name not in details}
        units = {name: pair for name, pair in tried.items() if pair}
        is_isolated = far_moved <= {*details, *units}
        details |= {
            name: "has changed as it would from {} to {}".format(*pair)
            for name, pair in units.items()
            if is_isolated or ks_distance(*samples[name]) == 1
        }
    return [
        DataFault(column=name, kind="rescaled", detail=detail) for name, detail in details.items()
    ]


# Columns that hold each other's values.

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


# Looking for every kind of fault in a batch's columns.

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

SearchColumns = Mapping[str, pd.Series]


def _rows(columns: SearchColumns) -> int:
    return len(next(iter(columns.values()), ()))


def _finite(cells: pd.Series) -> np.ndarray:
    values = cells.to_numpy(np.float64)
    return values[np.isfinite(values)]


def _flat_channels(known: SearchColumns, batch: SearchColumns) -> list[DataFault]:
    return [
        fault.changed(column=name.removesuffix(SPREAD), detail="is flat within every series")
        for name in known
        if name.endswith(SPREAD) and batch[name].max() == 0
        if (fault := stuck(name, known[name], batch[name]))
    ]


def _against(
    known: SearchColumns, batch: SearchColumns, distances: Mapping[str, float]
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
    def of(cls, known: SearchColumns, batch: SearchColumns) -> "_Explanation":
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


def _holds_known_values(name: str, known: SearchColumns, batch: SearchColumns) -> bool:
    """Return whether nearly all of a column's values occur in `known` just as they are."""
    values = _finite(batch[name])
    return bool(np.isin(values[values != 0], _finite(known[name])).mean() >= MOSTLY)


@dataclass(frozen=True)
class Subgroups:
    """Tells whether a batch is just those known rows that have one value in a column.

    A batch from one winter has one season, and its other columns are those of a winter too. A
    column that is stuck leaves the others as they were.
    """

    known: SearchColumns
    batch: SearchColumns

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


def data_faults(batch: SearchColumns, *known: SearchColumns) -> list[DataFault]:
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
