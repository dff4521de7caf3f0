"""The inputs on which an export is compared with its model: real rows, and altered copies.

A converted model goes wrong on what the run's own rows seldom hold: gaps, new categories and
extreme numbers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.tables import listing

REAL = "the run's own items"
NEW_CATEGORY = "a category that is new"
MOST_GROUPS, MOST_CELLS = 40, 20_000
"""A wider table has several columns altered at once, and a trial of it has fewer rows."""
RANGES_BEYOND = 5


@dataclass(frozen=True)
class Trial:
    description: str
    feeds: Mapping[str, np.ndarray]
    expected: Mapping[str, np.ndarray]


def _changes(cells: pd.Series, known: Sequence[Any]) -> dict[str, Any]:
    """Return the values to put in a column's place, by what they are."""
    changes: dict[str, Any] = {"a missing value": np.nan}
    if known:
        changes["each of its categories"] = np.resize(np.array(known, object), len(cells))
    if cells.dtype.kind == "M":
        far = pd.Timedelta(days=3653)
        return {"a missing value": pd.NaT, "an early date": cells - far, "a late date": cells + far}
    if (kind := pd.api.types.infer_dtype(cells.dropna().tolist())) in ("string", "empty"):
        return changes | {"a new category": NEW_CATEGORY}
    if kind in ("integer", "floating", "mixed-integer-float"):
        numbers = cells.astype(float)
        reach = RANGES_BEYOND * (numbers.max() - numbers.min() or abs(numbers.max()) or 1)
        low, high = np.floor(numbers.min() - reach), np.ceil(numbers.max() + reach)
        changes |= {"0": 0, "a very low value": int(low), "a very high value": int(high)}
    return changes


def _altered(
    rows: pd.DataFrame, known: Mapping[str, Sequence[Any]]
) -> Iterator[tuple[str, pd.DataFrame]]:
    for first in range(min(rows.shape[1], MOST_GROUPS)):
        names = list(rows.columns[first::MOST_GROUPS])
        count = max(len(rows), *(len(known.get(name, ())) for name in names))
        count = min(count, MOST_CELLS // rows.shape[1] + 1)
        some = rows.iloc[np.arange(count) % len(rows)].reset_index(drop=True)
        changes = {name: _changes(some[name], known.get(name, ())) for name in names}
        for what in dict.fromkeys(what for own in changes.values() for what in own):
            values = {name: own[what] for name, own in changes.items() if what in own}
            yield f"rows with {what} in {listing(values, 3)}", some.assign(**values)


def altered_trials(
    rows: pd.DataFrame,
    trial_of: Callable[[str, pd.DataFrame], Trial],
    known: Mapping[str, Sequence[Any]],
) -> Iterator[Trial]:
    """Yield a trial for each change of each column, unless the model itself has no answer."""
    for description, altered in _altered(rows, known):
        try:
            with np.errstate(all="ignore"):
                trial = trial_of(description, altered)
        except Exception:  # The user's estimator may raise anything.
            continue
        if all(np.isfinite(values.astype(np.float32)).all() for values in trial.expected.values()):
            yield trial
