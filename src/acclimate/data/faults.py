"""Finding data faults: columns that are emptied, stuck, respelled, rescaled or swapped.

A data fault is an error in how data was collected or exported, as opposed to a real shift.
Everything here works on samples of the raw columns, which `sampled_columns` gives. Each holds
floats or is categorical, with NaN for a missing value. A batch is compared with *known* columns,
which are those of a domain that the model is meant for.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy  # Its parts load on first use.
from pydantic import BaseModel, model_serializer

from acclimate.data.changes import SPREAD, chance_distance, distance, ks_distance, spelling_key
from acclimate.data.tables import listing

Columns = Mapping[str, pd.Series]
FaultKind = Literal["emptied", "stuck", "respelled", "rescaled", "swapped"]

FEWEST_ROWS = 10
"""In fewer rows, a column may be empty or hold one value by chance."""
CHANCE = 1e-4
"""A pattern counts as a fault only if a correct column would show it less often than this."""
NEARLY_ALL = 0.9
"""If this share of a column is empty, or has one value, all of it may be so at another site."""
MANY_GAPS = 0.2
"""A rise in the share of missing values that is worth reporting."""
NOTABLE_SHARE = 0.1
"""If a smaller share of the rows is respelled, or moves between categories, that is ignored."""
FEW_CATEGORIES = 12
"""Numbers with no more distinct values than this lose little as categories."""
ALL_RESPELLED = 0.98
"""Without similar names, new values are a fault only if they make up this share of the rows."""
LARGE_DISTANCE = 0.25
MOST_CHANGED = 10
"""If more columns than this changed, some would match a conversion of units by chance."""
REVEALING_SHARE = 0.6
"""A column reveals the label if it alone explains this share of the label's variance."""
LARGE_FACTOR, SAME_FACTOR = np.log(6), np.log(1.5)
"""Logarithms of the smallest factor that suggests another unit, and of a negligible factor."""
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
MOST_SUSPECTS, MOST_COMPARED = 12, 200
"""Limits on the cost: the columns that are tried for swaps, and the columns or values compared."""
CLOSER = 3
"""Undoing a swap or a conversion must bring columns this many times closer to what they were."""
PLACEHOLDERS = ("", "0", "false", "no", "n", "none")
MOST_DESCRIBED = 5
ADVICE = (
    "This suggests a data fault: an error in how the data was collected or exported, rather than a "
    "real change. Fix the input data first, because a model that is adapted to faulty data gets "
    "worse on correct data."
)
ADVICE_IF_LEFT_OUT = (
    "If this is an error in the input data, fix the data and run acclimate adapt again, so that "
    "the model can use the column. If the column is filled in only after the outcome is known, you "
    "need not do anything: the model should not use it."
)


class DataFault(BaseModel, frozen=True):
    """A sign that a column or channel is wrong because of an error, and not because of a shift."""

    column: str
    kind: FaultKind
    detail: str
    """Completes the sentence "It ...", about the column."""
    gives_label_away: bool | None = None
    left_out: bool | None = None
    """Whether acclimate's models ignore the column because of this fault."""

    @model_serializer
    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    def __str__(self) -> str:
        remedy = " acclimate's model does not use this column." * bool(self.left_out)
        # `deploy.endpoint` recognises a repeated warning by the form "NAME looks KIND: ".
        return f"{self.column!r} looks {self.kind}: it {self.detail}.{remedy}"


def described(faults: Sequence[DataFault]) -> list[str]:
    """Return a sentence for each of the first few faults, and one on what to do."""
    sentences = list(map(str, faults[:MOST_DESCRIBED]))
    if rest := [fault.column for fault in faults[MOST_DESCRIBED:]]:
        sentences.append(f"Other columns look faulty too: {listing(rest)}.")
    advice = ADVICE_IF_LEFT_OUT if all(fault.left_out for fault in faults) else ADVICE
    return [*sentences, advice] if faults else []


def data_faults(batch: Columns, *known: Columns) -> list[DataFault]:
    """Find a batch's faults, at most one for each column.

    The batch is compared with the nearest of the `known` domains. But a column is not faulty if it
    is empty, stuck or scaled in the same way in another of them.
    """
    searches = [_Search(one, batch) for one in known if _have_enough_rows(one, batch)]
    if not searches:
        return []
    nearest, *others = sorted(searches, key=lambda search: sum(search.distances.values()))
    return [
        fault
        for name, fault in nearest.faults.items()
        if fault.kind == "swapped" or not any(other.is_sound(name) for other in others)
        if not any(search.is_subgroup(fault) for search in searches)
    ]


def _rows(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def _have_enough_rows(known: Columns, batch: Columns) -> bool:
    return min(_rows(known), _rows(batch)) >= FEWEST_ROWS


def _finite(cells: pd.Series) -> np.ndarray:
    values = cells.to_numpy(np.float64)
    return values[np.isfinite(values)]


def _rows_like(cells: pd.Series, value: object) -> np.ndarray:
    """Return a mask of the cells that hold `value`, which may be a gap."""
    return np.asarray(cells.isna() if pd.isna(value) else cells.astype(object) == value)


class _Search:
    """A batch's columns, compared with those of one known domain."""

    def __init__(self, known: Columns, batch: Columns) -> None:
        self.known, self.batch = known, batch
        self.chance = chance_distance(_rows(known), _rows(batch))

    @cached_property
    def distances(self) -> dict[str, float]:
        return {name: distance(cells, self.batch[name]) for name, cells in self.known.items()}

    @cached_property
    def faults(self) -> dict[str, DataFault]:
        """Each faulty column's fault. The likeliest kinds are tried first."""
        known, batch, found = self.known, self.batch, dict[str, DataFault]()

        def note(name: str, kind: FaultKind, detail: str | None) -> None:
            if detail:
                found.setdefault(name, DataFault(column=name, kind=kind, detail=detail))

        names = [name for name in known if not name.endswith(SPREAD)]
        varied = [name for name in names if batch[name].nunique() > 1]
        for name in [name for name in names if name not in varied]:
            note(name, "emptied", _emptied(known[name], batch[name]))
            note(name, "stuck", _stuck(known[name], batch[name]))
        for name in [name for name in known if name.endswith(SPREAD)]:
            if batch[name].max() == 0 and _stuck(known[name], batch[name]):
                note(name.removesuffix(SPREAD), "stuck", "is constant within every series")
        live = [name for name in varied if known[name].nunique() > 1]
        numbers = [name for name in live if known[name].dtype.kind == "f"]
        categories = self._furthest(set(live) - set(numbers), MOST_SUSPECTS)
        for name, other in self._swapped_numbers(numbers) + self._swaps(categories):
            note(name, "swapped", f"has the values that {other!r} used to have")
        for name in [name for name in names if self.distances[name] >= NOTABLE_SHARE]:
            rule = _renumbered if known[name].dtype.kind == "f" else _respelled
            note(name, "respelled", rule(known[name], batch[name]))
        far = {name for name in names if self.distances[name] > max(self.chance, LARGE_DISTANCE)}
        for name, detail in self._rescaled(numbers, far - found.keys()).items():
            note(name, "rescaled", detail)
        return found

    def is_sound(self, name: str) -> bool:
        """Return whether the column is unchanged and has no fault."""
        return self.distances[name] <= self.chance and name not in self.faults

    def _furthest(self, names: Iterable[str], count: int) -> list[str]:
        return sorted(names, key=lambda name: (-self.distances[name], name))[:count]

    def _swapped_numbers(self, names: list[str]) -> list[tuple[str, str]]:
        """Find swaps among numbers. Correlations reveal those between equal distributions."""
        names = self._furthest(names, MOST_COMPARED)
        if len(names) < 2:
            return []
        before, after = _correlations(self.known, names), _correlations(self.batch, names)
        changes = np.sqrt(np.square(after - before).mean(1))
        moves = np.hypot([self.distances[name] for name in names], changes)
        suspects = np.argsort(-moves)[:MOST_SUSPECTS]
        gaps, places = np.square(after[suspects, None] - before[suspects]), np.arange(len(suspects))
        # A column correlates perfectly with itself, whatever it holds.
        gaps[places, :, suspects] = gaps[:, places, suspects] = 0
        return self._swaps([names[place] for place in suspects], np.sqrt(gaps.mean(2)))

    def _swaps(self, names: list[str], gaps: np.ndarray | float = 0) -> list[tuple[str, str]]:
        """Return each swapped column, with the one whose values it holds.

        `gaps[i, j]` adds to how unlike the batch's column i is to the known column j.
        """
        if len(names) < 2:
            return []
        distances = [[distance(self.known[j], self.batch[i]) for j in names] for i in names]
        misfit = np.hypot(distances, gaps)
        _, order = scipy.optimize.linear_sum_assignment(misfit)
        count, cycles = scipy.sparse.csgraph.connected_components(np.eye(len(names))[order])
        swaps = []
        for cycle in (np.flatnonzero(cycles == number) for number in range(count)):
            staying, crossed = misfit[cycle, cycle], misfit[cycle, order[cycle]]
            # A smaller improvement is enough if the remaining difference is within chance.
            closer = CLOSER if crossed.max() > self.chance else CLOSER - 1
            if staying.min() > self.chance and staying.sum() > closer * crossed.sum():
                swaps += [(names[place], names[order[place]]) for place in cycle]
        return swaps

    def _rescaled(self, names: list[str], far: set[str]) -> dict[str, str]:
        """Describe the columns among `names` whose unit changed. `far` has all that changed a lot.

        Real shifts rescale columns too: moving a vibration sensor changes some by a factor of nine.
        So a factor is a fault only if it is far larger than those of the other columns. The factor
        between two common units is a fault if the other columns did not change, or if the new
        values do not overlap the old. A new season can also scale a temperature, but it changes
        other columns too.
        """
        samples = {name: (_finite(self.known[name]), _finite(self.batch[name])) for name in names}
        moved, details = [name for name in names if self.distances[name] > self.chance], {}
        for name, log in _outlying_factors(samples).items():
            if name in moved:
                times, way = float(f"{np.exp(abs(log)):.2g}"), "larger" if log > 0 else "smaller"
                details[name] = f"has become about {times:,.10g} times {way}, as if in a new unit"
        tried = [name for name in moved if name not in details and len(moved) <= MOST_CHANGED]
        converted = {name: units for name in tried if (units := _conversion(*samples[name]))}
        is_isolated = far <= {*details, *converted}
        for name, (first, second) in converted.items():
            if is_isolated or ks_distance(*samples[name]) == 1:
                details[name] = f"has changed as if it had been converted from {first} to {second}"
        return details

    def is_subgroup(self, fault: DataFault) -> bool:
        """Return whether the batch could just be a part of what is known, such as one season."""
        name = fault.column
        if name + SPREAD in self.known or fault.kind not in ("stuck", "rescaled"):
            return False
        if fault.kind == "stuck":
            return self.resemblance(name, self.batch[name].dropna().iloc[0]) == "subgroup"
        values = _finite(self.batch[name])
        return bool(np.isin(values[values != 0], _finite(self.known[name])).mean() >= NEARLY_ALL)

    @cached_property
    def _varying(self) -> list[str]:
        """The columns that vary in the batch. One that hardly does may be stuck too."""
        tops = {
            name: self.batch[name].value_counts(True, dropna=False).max() for name in self.known
        }
        return [name for name, share in tops.items() if share < NEARLY_ALL]

    def resemblance(self, name: str, value: object) -> Literal["subgroup", "whole"] | None:
        """Return which known rows the batch resembles: those with `value`, all, or None if unclear.

        A batch from one winter has one season, and its other columns are those of a winter too. A
        column that is stuck leaves the others as they were.
        """
        rows = _rows_like(self.known[name], value)
        others = [other for other in self._varying if other != name]
        if rows.sum() < FEWEST_ROWS or not others:
            return None
        from_all = np.array([self.distances[one] for one in others])
        from_part = np.array([distance(self.known[one], self.batch[one], rows) for one in others])
        clearest = np.abs(from_all - from_part).argmax()
        near, far = sorted((from_all[clearest], from_part[clearest]))
        if far - near <= chance_distance(rows.sum(), _rows(self.batch)) or 2 * near >= far:
            return None
        return "whole" if near == from_all[clearest] else "subgroup"


# Rules for one column. Each returns the detail of its fault, or None.


def _is_unlikely(share: float, count: int) -> bool:
    """Return whether it is unlikely that all `count` rows show what a `share` of known rows do."""
    return share <= NEARLY_ALL and share**count < CHANCE


def _share(mask: pd.Series) -> float:
    """Return a share that is never 0, since a small sample rules nothing out."""
    return float((mask.sum() + 1) / (len(mask) + 2))


def _comes_in_runs(cells: pd.Series) -> bool:
    """Return whether equal values come in long runs, as months do in rows that are in time order.

    A correct batch may then lie within one run, and so have only one value.
    """
    codes = pd.factorize(cells.dropna())[0]
    if_shuffled = 1 - np.square(np.bincount(codes) / len(codes)).sum()
    return bool(np.mean(codes[1:] != codes[:-1]) < 0.1 * if_shuffled)


def _emptied(known: pd.Series, batch: pd.Series) -> str | None:
    gaps, usual = batch.isna().mean(), _share(known.isna())
    before = f"but it used to have a value in {known.notna().mean():.0%} of the items"
    if gaps == 1 and _is_unlikely(usual, len(batch)):
        return f"has no values at all, {before}"
    # Of a text or a date only its presence is recorded, and losing many is a fault too.
    has_lost_many = known.nunique() == 1 and known.dtype.kind != "f" and gaps - usual >= MANY_GAPS
    if has_lost_many and scipy.special.bdtrc(batch.isna().sum() - 1, len(batch), usual) <= CHANCE:
        return f"is empty in {gaps:.0%} of the items, {before}"
    return None


def _stuck(known: pd.Series, batch: pd.Series) -> str | None:
    """Test a column that has at most one value in the batch."""
    known, batch = known.dropna(), batch.dropna()
    if batch.empty or known.nunique() < 2 or _comes_in_runs(known):
        return None
    value = batch.iloc[0]
    if isinstance(value, str):
        share, shown = _share(known.map(spelling_key) == spelling_key(value)), repr(value)
    else:
        share, shown = _share(known == value), f"{value:g}"
    return f"is always {shown}, but it used to vary" if _is_unlikely(share, len(batch)) else None


def _resembles(old: str, new: str) -> bool:
    """Return True for code_18 and 18, or Male and M, but not for soil_1 and soil_10."""
    numbers = [[int(run) for run in re.findall(r"\d+", text)] for text in (old, new)]
    letters = (re.sub(r"[\W\d_]", "", spelling_key(text)) for text in (old, new))
    short, long = sorted(letters, key=len)
    is_part = long.startswith(short) or long.endswith(short)
    return is_part and (numbers[0] == numbers[1] if all(numbers) else bool(short))


def _shares_match(before: pd.Series, after: pd.Series) -> bool:
    """Return whether two lists of shares match, as they do if only the names changed."""
    return bool(1 - sum(map(min, before, after)) < NOTABLE_SHARE)


def _respelled(known: pd.Series, batch: pd.Series) -> str | None:
    if batch.count() < 2 or not known.count():
        return None
    listed, after = (cells.value_counts(normalize=True) for cells in (known, batch))
    before, after = listed[listed > 0], after[after > 0]
    new = after[~after.index.map(spelling_key).isin(listed.index.map(spelling_key))]
    gone = before[~before.index.map(spelling_key).isin(after.index.map(spelling_key))]
    staying = max(1 - gone.sum(), 1 / known.count())
    if new.sum() < NOTABLE_SHARE or not _is_unlikely(staying, batch.count()):
        return None
    olds = {
        value: next((old for old in gone.index[:MOST_COMPARED] if _resembles(old, value)), None)
        for value in new.index[:MOST_COMPARED]
    }
    matched = [value for value, old in olds.items() if old is not None]
    if new[matched].sum() >= max(NOTABLE_SHARE, new.sum() / 2):
        return f"has the value {matched[0]!r} where it used to have {olds[matched[0]]!r}"
    if new.sum() < ALL_RESPELLED or len(before) < 2 or _comes_in_runs(known):
        return None
    if len(before) > FEW_CATEGORIES and not _shares_match(before, after):
        return None  # Other towns or other products, which is a shift.
    return f"has only new values, such as {new.index[0]!r}, in place of {gone.index[0]!r}"


def _renumbered(known: pd.Series, batch: pd.Series) -> str | None:
    """Find codes that count from 1 where they counted from 0, or the other way round."""
    before, after = (np.unique(cells.dropna()) for cells in (known, batch))
    if not 1 < len(before) == len(after) <= FEW_CATEGORIES or {before[0], after[0]} != {0, 1}:
        return None
    shares = (cells.value_counts(normalize=True).sort_index() for cells in (known, batch))
    if np.ptp(after - before) or not _shares_match(*shares):
        return None
    return f"has codes that start at {after[0]:g}, but they used to start at {before[0]:g}"


# Units and swaps


def _deciles(values: np.ndarray) -> np.ndarray:
    return np.sort(values)[(np.linspace(0.1, 0.9, 9) * len(values)).astype(int)]


def _outlying_factors(samples: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> dict[str, float]:
    """Return the logarithm of each large factor, if it is twice that of any other column's."""
    logs = {}
    for name, pair in samples.items():
        sizes = [np.log(np.abs(values[values != 0])) for values in pair]
        if min(map(len, sizes)) >= FEWEST_ROWS:
            before, after = map(_deciles, sizes)
            narrow, wide = sorted((np.ptp(before), np.ptp(after)))
            # A factor keeps the values' proportions, which adding to them does not.
            if wide < 2 * narrow + 1:
                logs[name] = float(np.median(after - before))
    outlying: dict[str, float] = {}
    # From the largest down, so that one fault does not hide a smaller one.
    for name, log in sorted(logs.items(), key=lambda one: -abs(one[1])):
        if abs(log) >= LARGE_FACTOR:
            rest = [logs[other] for other in logs if other not in outlying]
            unlike = [abs(other) for other in rest if abs(other - log) > SAME_FACTOR]
            if abs(log) >= 2 * max(unlike, default=0):
                outlying[name] = log
    return outlying


def _conversion(known: np.ndarray, batch: np.ndarray) -> tuple[str, str] | None:
    """Return the units between which the batch can be converted back to look just as it did."""
    ways = {units: (1 / by, -plus / by) for units, (by, plus) in CONVERSIONS.items()}
    ways |= {(second, first): way for (first, second), way in CONVERSIONS.items()}
    before, after = _deciles(known), _deciles(batch)
    best = min(ways, key=lambda units: np.abs(np.polyval(ways[units], after) - before).sum())
    bound = min(chance_distance(len(known), len(batch)), ks_distance(known, batch) / CLOSER)
    return best if ks_distance(known, np.polyval(ways[best], batch)) <= bound else None


def _correlations(columns: Columns, names: list[str]) -> np.ndarray:
    """Return Spearman's correlations, with a gap as the middle rank."""
    ranks = pd.DataFrame({name: columns[name] for name in names}).rank()
    scores = ((ranks - ranks.mean()) / ranks.std()).fillna(0).to_numpy()
    return scores.T @ scores / len(scores)


# Columns that a model must not use


def with_dead_columns(source: Columns, target: Columns, labels: np.ndarray) -> list[DataFault]:
    """Find the target's faults, with `left_out` set where a model is better without the column.

    Those are *dead* columns, which have one value or none throughout the target. The worst are
    filled in after the outcome, as a refund is. They give the source's `labels` away, so a model
    learns little else, and they are still empty when it has to predict.

    But a target may really be of one country or product, and the model then needs the column that
    says so. So it is kept, unless the other columns speak against that or it holds a placeholder.
    """
    if not _have_enough_rows(source, target):
        return []
    search = _Search(source, target)
    faults = {name: one for name, one in search.faults.items() if not search.is_subgroup(one)}
    for name, cells in target.items():
        value, fault = cells.value_counts(dropna=False).idxmax(), faults.get(name)
        usual, now = _rows_like(source[name], value), _rows_like(cells, value)
        # A few outcomes may be known already, so a little of the variation may be left.
        has_stopped = 1 - now.mean() <= NOTABLE_SHARE * (1 - usual.mean())
        has_stopped &= usual.mean() ** len(cells) < CHANCE
        if has_stopped and _gives_away(source[name], labels):
            like = search.resemblance(name, value)
            # With other values left, a class may just have become rare, so that takes evidence.
            if like == "subgroup" or (like is None and not now.all()):
                continue
            detail = "almost reveals the label in the source, but hardly varies in the target"
            kind: FaultKind = "emptied" if pd.isna(value) else "stuck"
            fault = DataFault(column=name, kind=kind, detail=detail, gives_label_away=True)
        elif not fault or (fault.kind != "stuck" and cells.count()):
            continue
        is_blank = pd.isna(value) or value == 0 or str(value).casefold() in PLACEHOLDERS
        if is_blank or usual.sum() < FEWEST_ROWS or search.resemblance(name, value) == "whole":
            fault = fault.model_copy(update={"left_out": True})
        faults[name] = fault
    return list(faults.values())


def _gives_away(cells: pd.Series, labels: np.ndarray) -> bool:
    """Return whether the column alone explains over 60% of the variance of the labels.

    It is enough that it does so for one class. Labels that are numbers count by their rank.
    """
    if cells.dtype.kind == "f" and cells.nunique() > FEW_CATEGORIES:
        is_usual = cells == cells.mode()[0]
        cells = np.ceil(cells.mask(is_usual).rank(pct=True) * FEW_CATEGORIES).mask(is_usual, 0)
    bins = pd.factorize(cells, use_na_sentinel=False)[0]
    of_numbers = labels.dtype.kind == "f"
    outcomes = pd.DataFrame(labels).rank() if of_numbers else pd.get_dummies(labels, dtype=float)
    # A class with a handful of items is set apart by many a column, by chance.
    outcomes = outcomes.loc[:, outcomes.sum() >= FEWEST_ROWS]
    left = np.square(outcomes - outcomes.groupby(bins).transform("mean")).sum()
    freedom = len(bins) - bins.max() - 1
    return bool(freedom and (left / freedom < (1 - REVEALING_SHARE) * outcomes.var()).any())
