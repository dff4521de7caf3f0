"""Recognising text in .txt files, lists of strings and a table's columns."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.inputs import Array, Container, Folder, Manifest, Table, class_names
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.data.tables import listing
from acclimate.modalities.base import Modality, Reader
from acclimate.modalities.text.columns import free_text_columns, strings, useful_columns
from acclimate.runtime.progress import warn

COLUMN_CLAIM = 0.6
"""Above a plain table's."""


def _holds_strings(array: Array) -> bool:
    if array.key or len(array.shape) != 1 or array.dtype.kind not in "OU":
        return False
    return bool(pd.api.types.infer_dtype(array.load(), skipna=True) == "string")


class TextReader(Reader):
    kind, called, noun = "text", "text", "texts"
    suffixes = frozenset({".txt"})
    item_in_each_row = True

    def claim(self, container: Container, reading: Reading) -> float:
        if isinstance(container, Folder | Manifest):
            # Captions and notes lie beside images and clips, so other files win a tie.
            return container.share(self.suffixes) / 2
        if isinstance(container, Array):
            return COLUMN_CLAIM * _holds_strings(container)
        if reading.text_columns:
            return 1
        if reading.has_rows_of_steps:
            return 0
        return COLUMN_CLAIM * bool(
            self._listed(container) or self._has_useful_text(container, reading)
        )

    def _listed(self, table: Table) -> Manifest | None:
        """The .txt files that a column names, unless the table holds the text itself."""
        listed = table.listed_files(self.suffixes)
        return (
            listed
            if listed and not (table.has_features or free_text_columns(table.frame))
            else None
        )

    def _has_useful_text(self, table: Table, reading: Reading) -> bool:
        if table.labels is None:
            return False
        labels = class_names(table.labels, len(table.frame), table.name)
        useful, useless = useful_columns(table.frame, labels, reading.categorical)
        if useless:
            warn(
                f"Not reading columns of {table.name} as free text, since their words say nothing "
                f"about the class: {listing(useless)}. To insist, pass --text-column."
            )
        return bool(useful)

    def read(self, container: Container, reading: Reading) -> Items | None:
        items = self._items(container, reading)
        return None if items is None else replace(items, encoding=reading.encoding)

    def _items(self, container: Container, reading: Reading) -> Items | None:
        if isinstance(container, Folder):
            return container.items(self.kind, self.suffixes, self.noun)
        if isinstance(container, Manifest):
            return container.listed(self.kind) if container.share(self.suffixes) else None
        if isinstance(container, Table):
            listed = None if reading.text_columns else self._listed(container)
            return (
                listed.listed(self.kind) if listed else container.items(self.kind, container.frame)
            )
        if not _holds_strings(container):
            return None
        texts = strings(pd.Series(container.load(), dtype=object))
        return container.items(self.kind, np.array(texts, object))

    def modality(self) -> Modality[Any]:
        from acclimate.modalities.text.modality import Text

        return Text()
