"""The inputs on which an ONNX file is compared with its model: real rows, and altered copies.

Conversion errors usually show on values that the run's own rows seldom have: missing values, new
categories and extreme numbers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from acclimate.data.tables import listing
from acclimate.errors import AcclimateError

TOLERANCE = 1e-4
REAL = "the run's own items"
NEW_CATEGORY = "a category that is new"
MOST_GROUPS, MOST_CELLS = 40, 20_000
"""A wider table has several columns altered at once, and a trial of it has fewer rows."""
RANGES_BEYOND = 5


class Trial(NamedTuple):
    """Values for a file's inputs, and the model's own outputs for them."""

    description: str
    feeds: Mapping[str, np.ndarray]
    expected: Mapping[str, np.ndarray]


class Converted(NamedTuple):
    """An ONNX model, and what goes with it."""

    graph: Any
    trials: Iterable[Trial]
    sample: Mapping[str, np.ndarray]
    """The inputs of a made-up item, since the run's own items may be private."""
    notes: Mapping[str, str] = {}
    """For the file's metadata."""
    beside: Mapping[str, bytes] = {}
    """Files to write next to it, by suffix."""


def _changes(cells: pd.Series, known: Sequence[Any]) -> dict[str, Any]:
    """Return replacements for a column's cells. Each key describes one for an error message."""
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


def altered_trials(
    rows: pd.DataFrame,
    trial_of: Callable[[str, pd.DataFrame], Trial],
    known: Mapping[str, Any],
    groups: int = MOST_GROUPS,
) -> Iterator[Trial]:
    """Yield a trial for each change in each group of columns, except those that the model refuses.

    `known` has the categories to try in each column.
    """
    for first in range(min(rows.shape[1], groups)):
        names = list(rows.columns[first::groups])
        count = max(len(rows), *(len(known.get(name, ())) for name in names))
        count = min(count, MOST_CELLS // rows.shape[1] + 1)
        some = rows.iloc[np.arange(count) % len(rows)].reset_index(drop=True)
        changes = {name: _changes(some[name], known.get(name, ())) for name in names}
        for what in dict.fromkeys(what for each in changes.values() for what in each):
            values = {name: each[what] for name, each in changes.items() if what in each}
            altered = some.assign(**values)
            try:
                with np.errstate(all="ignore"):
                    trial = trial_of(f"rows with {what} in {listing(values, 3)}", altered)
            except Exception:  # The user's estimator may raise anything.
                continue
            if all(np.isfinite(one.astype(np.float32)).all() for one in trial.expected.values()):
                yield trial


def verify(session: Any, trials: Iterable[Trial]) -> float:
    """Return the file's largest difference from the model, or raise an error if it is too large.

    Probabilities are compared directly. Predicted numbers are compared relative to their size,
    which counts as at least the largest number in the first trial.
    """
    largest, scale = 0.0, 0.0
    for trial in trials:
        expected = np.stack(list(trial.expected.values()))
        scale = scale or float(np.abs(expected).max()) or 1
        try:
            gaps = np.abs(np.stack(session.run(list(trial.expected), trial.feeds)) - expected)
        except Exception as error:  # onnxruntime's have no common class.
            raise AcclimateError(f"the file fails on {trial.description} ({error})") from error
        if "probabilities" not in trial.expected:
            gaps = gaps / np.maximum(np.abs(expected), scale)
        largest = max(largest, float(np.nan_to_num(gaps, nan=np.inf).max()))
        if largest > TOLERANCE:
            raise AcclimateError(
                f"the file differs from the model by {largest:.2g} on {trial.description}"
            )
    return largest
