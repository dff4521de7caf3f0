"""Columns that came in another unit.

Real shifts rescale columns too: moving a vibration sensor changes some by a factor of nine. So a
factor is a fault only if it is far beyond what the other columns did, or if it is that of two
common units while the other columns stood still or the values left their range altogether. A
change of season can scale a temperature as a unit would, but it moves other columns too.
"""

from collections.abc import Mapping

import numpy as np

from acclimate.geometry.changes import chance_distance, ks_distance
from acclimate.runs.summary import DataFault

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
