"""What a study returns: rows for a table and panels for a figure, with no drawing code."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TypeAlias

import numpy as np

from acclimate.research.theory.numerics import check_count


@dataclass(frozen=True)
class Spread:
    """Mean and standard deviation over seeds."""

    mean: float
    sd: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        array = np.array(list(values))
        return cls(float(array.mean()), float(array.std(ddof=1)) if len(array) > 1 else 0.0)


Cell: TypeAlias = str | int | float | Spread | None
Row: TypeAlias = Mapping[str, Cell]


@dataclass(frozen=True)
class Lines:
    """A panel that plots some columns of `rows` against another. None leaves a gap."""

    title: str
    rows: Sequence[Row]
    x: str
    columns: Sequence[str]
    y_label: str
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Bars:
    """A panel with one horizontal bar per entry."""

    title: str
    values: Mapping[str, Cell]
    value_label: str


@dataclass(frozen=True)
class Study:
    title: str
    rows: Sequence[Row]
    panels: Sequence[Lines | Bars]
    notes: Sequence[str] = field(default_factory=list)

    def to_json(self) -> dict[str, object]:
        rows = [
            {name: asdict(cell) if isinstance(cell, Spread) else cell for name, cell in row.items()}
            for row in self.rows
        ]
        return {"title": self.title, "rows": rows, "notes": list(self.notes)}

    def text_rows(self) -> list[list[str]]:
        return [[_text(cell) for cell in row.values()] for row in self.rows]


def seed_range(seeds: int) -> range:
    check_count("seeds", seeds)
    return range(seeds)


def spreads(runs: Sequence[Mapping[str, float]]) -> dict[str, Spread]:
    """Summarise each key over runs that share their keys."""
    return {name: Spread.of(run[name] for run in runs) for name in runs[0]}


def _text(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return f"{cell.mean:.4f} ± {cell.sd:.4f}"
    if isinstance(cell, float):
        return f"{cell:z.4f}"
    return "-" if cell is None else str(cell)
