"""What is learned about each column of the source, and where its features lie in a row."""

import re
from collections.abc import Collection, Iterator, Sequence
from datetime import date, timedelta
from typing import Literal, Self

from pydantic import Field

from acclimate.data.reading_options import column_key
from acclimate.modalities.tables.vectors import VectorFormat
from acclimate.models.formats import Columns
from acclimate.runtime.settings import Settings

Cycle = Literal["year", "week", "day"]


class Dates(Settings):
    """The source's range in days since 1970, and the cycles that it covers."""

    first: float
    last: float
    cycles: tuple[Cycle, ...]
    day_first: bool | None


class Column(Settings):
    """Categories are one-hot. Any other column gives its value, then a flag for a gap if
    `flags_missing`, then for dates the sine and cosine of each cycle.

    The first four fields make up the repr, which identifies a model in a saved run's settings.
    """

    name: str
    categories: tuple[str, ...] | None = None
    median: float = 0
    flags_missing: bool = False
    unlisted_share: float = Field(0, repr=False)
    """The share of new rows expected to hold none of the categories."""
    unit: str = Field("", repr=False)
    decimal_mark: str = Field("", repr=False)
    dates: Dates | None = Field(None, repr=False)

    @property
    def width(self) -> int:
        if self.categories is not None:
            return len(self.categories)
        return 1 + self.flags_missing + (2 * len(self.dates.cycles) if self.dates else 0)

    @property
    def usual_cell(self) -> str | float:
        if self.categories is not None:
            return next(filter(None, self.categories), "")
        if self.dates:
            return (date(1970, 1, 1) + timedelta(self.median)).isoformat()
        number = float(f"{self.median:.6g}")
        return f"{number:.0f}%" if self.unit == "%" else number


class TableFormat(VectorFormat):
    kind: Literal["table"] = "table"
    columns: tuple[Column, ...]
    ignored: tuple[str, ...] = ()
    matches_spellings: bool = Field(False, repr=False)
    """Whether Y counts as the category yes. Models saved without this key match exactly."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)

    def spans(self) -> Iterator[tuple[Column, slice]]:
        start = 0
        for column in self.columns:
            yield column, slice(start, start + column.width)
            start += column.width

    def usual_row(self) -> dict[str, str | float]:
        row = {column.name: column.usual_cell for column in self.columns}
        if not all(map(str.isdigit, [*row, *self.ignored])):
            return row
        # An array must come with its unused columns too.
        return {name: row.get(name, 0.0) for name in sorted([*row, *self.ignored], key=int)}

    @property
    def groups(self) -> dict[str, slice]:
        """Each column's features in an encoded row."""
        return {column.name: span for column, span in self.spans()}

    def columns_read(self, names: Sequence[str]) -> list[str]:
        # A column of lists or records is read as several, such as v[0] or v.x.
        read = {
            key[: end.start()]
            for key in map(column_key, self.groups)
            for end in re.finditer(r"[\[.]|$", key)
        }
        return [name for name in names if column_key(name) in read]

    def without_columns(self, names: Collection[str]) -> Self:
        kept = tuple(column for column in self.columns if column.name not in names)
        changes = {"columns": kept, "ignored": (*self.ignored, *names)}
        return self.model_copy(update=changes) if kept else self

    @property
    def native_columns(self) -> Columns:
        spans = list(self.spans())
        return Columns(
            [(span.start, span.stop) for column, span in spans if column.categories is not None],
            [(span.start, span.start + 1) for column, span in spans if column.flags_missing],
        )
