"""Any table, or an (N, D) array, that no other kind claims."""

from dataclasses import replace
from typing import Any

import pandas as pd

from acclimate.data import tables
from acclimate.data.inputs import Array, Container, Table
from acclimate.data.items import Items
from acclimate.data.margins import set_aside
from acclimate.data.reading_options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.base import Modality, Reader

PLAIN_CLAIM = 0.5
"""Any table will do, so a kind that recognises its own columns claims more."""


def _frame(array: Array) -> pd.DataFrame:
    if len(array.shape) != 2:
        raise AcclimateError(
            f"'features' in {array.name} has shape {array.shape}. Features are (N, D); images are "
            "(N, H, W) or (N, H, W, C)."
        )
    tables.check_width(array.shape[1], array.name)
    return tables.tidy(pd.DataFrame(array.load(), copy=False), array.name)


class TableReader(Reader):
    kind, called, noun, array_key = "table", "a table", "rows", "features"
    item_in_each_row = True

    def _may_hold(self, container: Container) -> bool:
        if isinstance(container, Array):
            return container.key == self.array_key if container.key else len(container.shape) == 2
        return isinstance(container, Table)

    def claim(self, container: Container, reading: Reading) -> float:
        return PLAIN_CLAIM if self._may_hold(container) else 0

    def read(self, container: Container, reading: Reading) -> Items | None:
        if isinstance(container, Table):
            return container.items(self.kind, container.frame)
        if isinstance(container, Array) and self._may_hold(container):
            frame, margins = set_aside(_frame(container), reading)
            given = container.margins  # An .npz file's groups, and a Series' index.
            groups = given.groups if margins.groups is None else margins.groups
            roles = {**margins.roles, **given.roles}
            margins = replace(margins, roles=roles, index=given.index, groups=groups)
            return replace(container, margins=margins).items(self.kind, frame)
        return None

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.tables.modality import Tables

        return Tables()
