"""Labels as numbers, however they are written, or a message that names the cell."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from acclimate.data.items import Items
from acclimate.data.numbers import Numbers, decimal_mark_of, read_numbers
from acclimate.errors import AcclimateError

LARGEST = 1e30
"""An exported model computes in float32."""


def _unit_of(cell: str) -> tuple[str, ...]:
    return read_numbers(pd.Series([cell], dtype=object)).units


def _faults(cells: pd.Series, found: Numbers) -> list[tuple[np.ndarray, str]]:
    """The rows of each kind of fault, and what is wrong with them."""
    gaps, rows = np.isnan(found.values) & ~found.is_word, np.flatnonzero
    faults = [
        (rows(found.is_word), "is not a number"),
        (rows(gaps), "stands for a gap. Label or remove such rows"),
        (rows(np.abs(found.values) > LARGEST), "is not a finite number of a usable size"),
        (found.guessed, "may have a decimal comma or a thousands separator. Write it without one"),
    ]
    if found.has_bounds:
        faults.append((rows(cells.str.contains(r"^[<>≤≥~]|\+$")), "is a bound, not a value"))
    if len(found.units) > 1:
        units = cells.map({cell: _unit_of(cell) for cell in cells.unique()[:1000]}).dropna()
        usual = units.mode()[0]
        other = units.index[[unit != usual for unit in units]].to_numpy()
        faults.append((other, f"is in another unit than the rest ({', '.join(found.units)})"))
    return faults


def checked_numbers(
    labels: np.ndarray, place: Callable[[int], str], mark: str = "", unit: str = ""
) -> Numbers:
    """`place` names a position for the user. `unit` is that of the labels which were learnt."""
    cells = pd.Series(labels, dtype=object)
    found = read_numbers(cells, mark)
    for rows, problem in _faults(cells, found):
        if len(rows):
            others = f" {len(rows):,} labels are like that." * (len(rows) > 1)
            raise AcclimateError(
                f"The label {cells.iloc[rows[0]]!r} {place(int(rows[0]))} {problem}.{others}"
            )
    if unit and found.units and found.units != (unit,):
        raise AcclimateError(
            f"The label {cells.iloc[0]!r} {place(0)} is in {found.units[0]}, but the source's "
            f"labels are in {unit}. Convert them."
        )
    return found


def numbers_of(items: Items, unit: str = "") -> Numbers:
    """A table's other columns tell what a comma in its labels means."""
    mark = decimal_mark_of(items.content) if isinstance(items.content, pd.DataFrame) else ""
    return checked_numbers(
        items.known_labels, lambda row: f"in data row {row + 1} of {items.name}", mark, unit
    )
