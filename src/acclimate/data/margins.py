"""The columns that the user sets apart from the features, and a DataFrame's own index."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from acclimate.data.labels import class_name
from acclimate.data.reading_options import Reading
from acclimate.data.tables import find_column, is_text

LABEL, ID, GROUP, TIME, FILES, WEIGHT = "label", "id", "group", "time", "files", "weight"
DROPPED, LEFT_OUT = "dropped", "left out"
"""By the user, and by acclimate."""


@dataclass(frozen=True)
class Margins:
    """What a table says about its rows and columns, apart from what a model learns from."""

    roles: Mapping[str, str] = field(default_factory=dict)
    """Every column in its order. The role is empty for those that a modality decides on."""
    index: pd.Index | None = None
    ids: pd.Series | None = None
    """The id column, in its own type."""
    groups: pd.Series | None = None
    times: pd.Series | None = None
    """None in a long table, whose reader takes the column."""
    aside: pd.DataFrame | None = None
    """All those columns and the dropped ones, which the user's own estimator may yet read."""

    def select(self, positions: np.ndarray) -> "Margins":
        index = None if self.index is None else self.index[positions]
        columns = (self.ids, self.groups, self.times, self.aside)
        kept = (None if cells is None else cells.iloc[positions] for cells in columns)
        return Margins(self.roles, index, *kept)

    def with_role(self, column: str, role: str) -> "Margins":
        return replace(self, roles={**self.roles, column: self.roles.get(column) or role})

    def written_ids(self) -> np.ndarray | None:
        """As text, which no number format can round."""
        if self.ids is None:
            return None
        if is_text(self.ids) or self.ids.dtype.kind in "iu":
            return self.ids.astype("string").fillna("").to_numpy(object)
        cells = zip(self.ids, self.ids.isna(), strict=True)
        return np.array(["" if is_gap else _as_text(cell) for cell, is_gap in cells], object)

    def restored(self, results: pd.DataFrame, positions: np.ndarray) -> pd.DataFrame:
        """`results` for the rows at `positions`, ready to be joined to the user's table.

        Their index goes into `id`: programs rely on the results themselves counting from 0.
        """
        own = self.select(positions)
        if own.ids is not None:
            return results.assign(id=own.ids.array)
        return results if own.index is None else results.assign(id=own.index.to_flat_index().array)


def _as_text(cell: object) -> str:
    if isinstance(cell, bytes) and not cell.isascii():
        return cell.hex()  # Parquet stores a UUID as 16 bytes.
    return cell if isinstance(cell, str) else class_name(cell)


def set_aside(frame: pd.DataFrame, reading: Reading) -> tuple[pd.DataFrame, Margins]:
    """`frame` without the columns that are neither features nor labels. It need not have them."""
    stated = [
        *((name, DROPPED) for name in reading.dropped),
        (reading.label_column, LABEL),
        (reading.id_column, ID),
        (reading.group_column, GROUP),
        (reading.time_column, TIME),
        (reading.weight_column, WEIGHT),
    ]
    found = {col: role for name, role in stated if name and (col := find_column(frame, name))}
    roles = dict.fromkeys(map(str, frame.columns), "") | found
    # In a long table the id names a series, not a row, and its reader needs it and the time.
    gone = (DROPPED, GROUP, WEIGHT, *(() if reading.has_rows_of_steps else (ID, TIME)))
    aside = {role: frame[name] for name, role in found.items() if role in gone}
    margins = Margins(roles, None, aside.get(ID), aside.get(GROUP), aside.get(TIME))
    if unwanted := [name for name in found if found[name] in gone]:
        return frame.drop(columns=unwanted), replace(margins, aside=frame[unwanted])
    return frame, margins
