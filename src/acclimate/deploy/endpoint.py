"""A model with everything that it needs to predict. `Predictor`, the server and exports use it."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from acclimate.console import collected_warnings, silenced, warn, warning_only_if
from acclimate.data.in_memory import is_one_row
from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.data.roles import report_missing_ids
from acclimate.data.tables import find_column, is_among
from acclimate.deploy import requests
from acclimate.deploy.operating_point import OperatingPoint
from acclimate.deploy.requests import NAME, Body, Row, RowReader, Sent
from acclimate.errors import AcclimateError
from acclimate.files import serving
from acclimate.modalities.base import Reader
from acclimate.modalities.prediction import predictions_of
from acclimate.modalities.reading import modality_of, read_in_parts, reader_of
from acclimate.modalities.tables.cells import TableFormat
from acclimate.models.formats import NO_NETWORK
from acclimate.models.model import Model, Results
from acclimate.store.feed import Feed, FeedWatch
from acclimate.store.model_files import load_model
from acclimate.store.run import Run, Which
from acclimate.store.target import read_target

TRIAL_ITEMS = 200
_DETAILS = re.compile(r" \(rows [\d,]+ to [\d,]+\)|\d+% of its rows.*|data row.*| looks \w+: .*")
"""The parts of a warning that differ when two parts of one table have the same problem."""
_NETWORKS = threading.RLock()
"""Networks run one at a time. One may be converted on first use, and each uses every core."""


def target_sample(run: Run) -> Items | None:
    """Return a few target items to test a model on, or None if the target cannot be read."""
    with suppress(AcclimateError), warning_only_if(lambda _: False):
        items = read_target(run)
        return items.select(np.arange(min(len(items), TRIAL_ITEMS)))
    return None


@dataclass(frozen=True)
class Endpoint:
    """A model, how its inputs are read, and its operating point. It needs no run's folder."""

    model: Model
    reading: Reading
    point: OperatingPoint = field(default_factory=OperatingPoint)
    watch: FeedWatch | None = None
    """Warns of data faults. It holds some of the user's rows, so exports and pickles omit it."""

    @classmethod
    def of_run(cls, run: Run, which: Which) -> Self:
        model = load_model(run.model_folder(which))
        watch = FeedWatch(Feed.of_run(run, model.layout))
        return cls(model, Reading.of_run(run.record()), watch=watch)

    def at(self, point: OperatingPoint) -> Self:
        """Return a copy that applies the thresholds of `point`."""
        return replace(self, model=point.applied_to(self.model), point=point)

    @property
    def reader(self) -> Reader:
        return reader_of(self.model.layout.kind)

    @property
    def has_network(self) -> bool:
        return self.model.encoder.architecture != NO_NETWORK

    def lock(self) -> AbstractContextManager[object]:
        """Return the lock to hold while the model runs."""
        return _NETWORKS if self.has_network else nullcontext()

    def predictions(self, items: Items, skips_unreadable: bool = True) -> Results:
        with self.lock():
            return predictions_of(self.model, items, skips_unreadable, self.watch)

    def columns(self, predictions: np.ndarray, each_class: bool) -> dict[str, np.ndarray]:
        """Return the columns that `predict` gives after the ids."""
        columns = self.model.task.columns(predictions, each_class)
        if not (triage := self.point.triage):
            return columns
        first = {name: columns[name] for name in ("label", "confidence")}
        return first | {"action": triage.actions(*first.values())} | columns

    def _table(self, ids: Any, predictions: np.ndarray, each_class: bool) -> pd.DataFrame:
        table = pd.DataFrame({"id": ids} | self.columns(predictions, each_class), copy=False)
        table.attrs |= {name: part.model_dump() for name, part in self.point if part}
        return table

    def _predict(self, items: Items, each_class: bool, skips_unreadable: bool) -> pd.DataFrame:
        """Return the table that `predict` gives, with the user's own ids."""
        results = self.predictions(items, skips_unreadable)
        ids = items.metadata.own_ids(results.positions, items.ids[results.positions])
        return self._table(ids, results.values, each_class)

    @cached_property
    def row_reader(self) -> RowReader | None:
        """A quick reader of single rows, if the model's features are a table's own columns."""
        layout, encoder = self.model.layout, self.model.encoder
        if not isinstance(layout, TableFormat) or self.has_network or encoder.user_estimator:
            return None
        return RowReader(layout, self.reading)

    def single_row(self, given: Input, warns_of_ids: bool = False) -> Row | None:
        """Return the input as a `Row` if `row_reader` can read it, and issue its warnings."""
        if not (self.row_reader and (row := self.row_reader.read_input(given, warns_of_ids))):
            return None
        for message in row.warnings:
            warn(message)
        return row

    def with_dict_read(self, given: Input) -> Input:
        """Return `Items` for a dict that holds one row, and any other input unchanged.

        This is the quick way for what `single_row` cannot take, such as a text.
        """
        if self.reader.item_in_each_row and is_one_row(given) and not is_among("path", given):
            return requests.one_row(given, self.reader, self.reading)
        return given

    def tables(self, given: Input, each_class: bool) -> Iterator[pd.DataFrame]:
        """Predict for an input a part at a time. Each warning is given for one part only."""
        if row := self.single_row(given, warns_of_ids=True):
            yield self._table(row.ids, self.model.on_features(row.features[None]), each_class)
            return
        parts = read_in_parts(self.with_dict_read(given), self.reading, self.model.layout.kind)
        said = set[str]()

        def is_new(message: str) -> bool:
            known = len(said)
            said.add(_DETAILS.sub("", message))
            return len(said) > known

        while True:
            with warning_only_if(is_new):
                if (items := next(parts, None)) is None:
                    return
                report_missing_ids(items, self.reading)
                table = self._predict(items, each_class, skips_unreadable=True)
            yield table

    # Answering another program.

    @cached_property
    def example(self) -> pd.DataFrame:
        """A made-up request. Every real request is converted to the same form."""
        layout, estimator = self.model.layout, self.model.encoder.user_estimator
        example = modality_of(layout.kind).example(layout, self.reading)
        if estimator and estimator.usage.form:
            for name, value in estimator.usage.form.typical.items():  # It may read dropped columns.
                example[find_column(example, name) or name] = value
        return example

    def sample_request(self) -> dict[str, Any]:
        """Return the example as the JSON of a request."""
        if isinstance(sent := self.accepted(self.example), pd.DataFrame):
            return {"dataframe_records": requests.as_records(sent)}
        return dict(json.loads(Body.of(sent).content))

    def accepted(self, sent: Sent) -> Sent:
        """Return a request as rows if the model takes rows, or else as files' bytes or arrays."""
        return requests.in_form_of(self.example, sent, self.reader, self.reading)

    def items(self, accepted: Sent, name: str = NAME) -> Items:
        return requests.items_of(accepted, self.reader, self.reading, name)

    def answer(self, accepted: Sent, each_class: bool = False) -> tuple[pd.DataFrame, list[str]]:
        """Return a prediction for every item, and the warnings that `predict` would print."""
        with serving(), silenced(), collected_warnings() as warnings:
            return self._predict(self.items(accepted), each_class, skips_unreadable=False), warnings
