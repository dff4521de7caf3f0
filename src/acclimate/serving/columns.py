"""Which columns of a request may be stored for monitoring. The others may identify a person."""

import re
from collections.abc import Collection
from contextlib import suppress

import pandas as pd

from acclimate.data.tables import column_key, is_among
from acclimate.errors import AcclimateError
from acclimate.modalities.registry import modality_of
from acclimate.predicting.requests import Endpoint, Sent


def _without_position(name: str) -> str:
    """The model's column `v[0]` may come in a column `v` of lists."""
    return column_key(re.sub(r"\[\d+\]$", "", name))


class StoredColumns:
    """Those that the model reads, the id, group and time columns, and `for_estimator`."""

    def __init__(self, endpoint: Endpoint, for_estimator: Collection[str] = ()) -> None:
        layout, reading = endpoint.predictor.model.layout, endpoint.reading
        ignored = getattr(layout, "ignored", ())
        asked = list(modality_of(layout.kind).example(layout, reading).columns)
        named = filter(None, (reading.id_column, reading.group_column, reading.time_column))
        self._always = set(map(column_key, [*named, *for_estimator]))
        self._never = set(map(column_key, [reading.label_column, *reading.dropped]))
        self._read = {_without_position(name) for name in asked if name not in ignored}
        # An array must keep its width, so its identifiers are emptied instead.
        self._emptied = [name for name in asked if name in ignored and name not in for_estimator]

    def includes(self, name: str, is_matched_by_name: bool = True) -> bool:
        is_read = not is_matched_by_name or _without_position(name) in self._read
        return column_key(name) in self._always or (is_read and column_key(name) not in self._never)

    def of(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return what may be stored of `rows`. A lone text or a channel may come under any name."""
        is_matched_by_name = self._read <= set(map(_without_position, rows.columns))
        kept = rows[[name for name in rows.columns if self.includes(name, is_matched_by_name)]]
        return kept.assign(**dict.fromkeys(self._emptied)) if self._emptied else kept


def needed_by_estimator(endpoint: Endpoint, trial: Sent | None) -> tuple[str, ...]:
    """Return the columns that only the user's estimator reads, and that it cannot do without.

    It lists every column that it was fitted on, also those that its first step drops.
    """
    own, stored = endpoint.predictor.model.encoder.own, StoredColumns(endpoint)
    listed = own.usage.form.columns if own and own.usage.form else ()
    others = tuple(name for name in listed if not stored.includes(name))
    if not (others and isinstance(trial, pd.DataFrame)):
        return others
    usual, _ = endpoint.answer(trial)

    def matters(column: str) -> bool:
        rest = trial[[name for name in trial.columns if not is_among(name, [column])]]
        with suppress(AcclimateError):
            return not endpoint.answer(rest)[0].equals(usual)
        return True

    return tuple(filter(matters, others))
