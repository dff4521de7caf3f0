"""A model with all that it needs to answer. The commands, the server and MLflow all go by this."""

import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import pandas as pd
from pydantic import ValidationError

from acclimate.console import warning_only_if
from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.data.roles import report_missing_ids
from acclimate.deploy.operating_point import OperatingPoint
from acclimate.errors import AcclimateError
from acclimate.files import read_json, write_json
from acclimate.modalities import prediction
from acclimate.modalities.reading import read_in_parts
from acclimate.models.formats import NO_NETWORK
from acclimate.models.model import Model, Results
from acclimate.store.feed import Feed, FeedWatch
from acclimate.store.model_files import load_model
from acclimate.store.run import Run, Which

FILE, MODEL = "predictor.json", "model"
_PARTICULARS = re.compile(
    r" \(rows [\d,]+ to [\d,]+\)|\d+% of its rows.*|data row.*| looks \w+: .*"
)
"""Where two parts of one table differ in a warning about the same thing."""
_NETWORKS = threading.RLock()
"""A network may be traced or converted on first use, and takes every core in any case."""


@dataclass(frozen=True)
class Predictor:
    model: Model
    reading: Reading
    point: OperatingPoint = field(default_factory=OperatingPoint)
    watch: FeedWatch | None = None
    """An export has none, since it needs a sample of the user's data."""

    @classmethod
    def of_run(cls, run: Run, which: Which) -> Self:
        model = load_model(run.model_folder(which))
        return cls(
            model, Reading.of_run(run.record()), watch=FeedWatch(Feed.of_run(run, model.layout))
        )

    def at(self, point: OperatingPoint) -> Self:
        return replace(self, model=point.applied_to(self.model), point=point)

    def save(self, folder: Path, model_folder: Path) -> None:
        """With a copy of the files that its model was loaded from, and nothing else of the run."""
        shutil.copytree(model_folder, folder / MODEL)
        parts = {"reading": self.reading, "point": self.point}
        write_json(folder / FILE, {key: one.model_dump(mode="json") for key, one in parts.items()})

    @classmethod
    def load(cls, folder: Path) -> Self:
        saved = read_json(folder / FILE)
        try:
            reading, point = Reading(**saved["reading"]), OperatingPoint(**saved["point"])
        except (ValidationError, KeyError, TypeError) as error:
            raise AcclimateError(f"{folder / FILE} is damaged.") from error
        return cls(load_model(folder / MODEL), reading).at(point)

    @property
    def has_network(self) -> bool:
        return self.model.encoder.architecture != NO_NETWORK

    def turn(self) -> AbstractContextManager[object]:
        """Held while the model runs."""
        return _NETWORKS if self.has_network else nullcontext()

    def features(self, items: Items) -> Results:
        with self.turn():
            return prediction.features_of(self.model, items)

    def predictions(self, items: Items, skips_unreadable: bool = True) -> Results:
        with self.turn():
            return prediction.predictions_of(self.model, items, skips_unreadable, self.watch)

    def table(self, items: Items, each_class: bool, skips_unreadable: bool = True) -> pd.DataFrame:
        """With the user's own ids."""
        results = self.predictions(items, skips_unreadable)
        table = self.model.task.table(items.ids[results.positions], results.values, each_class)
        table = items.margins.restored(table, results.positions)
        if flagging := self.point.flagging:
            table.attrs["flagging"] = flagging.model_dump()
        if triage := self.point.triage:
            actions = triage.actions(table["label"].to_numpy(), table["confidence"].to_numpy())
            table.insert(3, "action", actions)
            table.attrs["triage"] = triage.model_dump()
        return table

    def tables(self, given: Input, each_class: bool) -> Iterator[pd.DataFrame]:
        """A part at a time. A warning is given for the first part that calls for it."""
        parts, said = read_in_parts(given, self.reading, self.model.layout.kind), set[str]()

        def is_news(message: str) -> bool:
            known = len(said)
            said.add(_PARTICULARS.sub("", message))
            return len(said) > known

        while True:
            with warning_only_if(is_news):
                if (items := next(parts, None)) is None:
                    return
                report_missing_ids(items, self.reading)
                table = self.table(items, each_class)
            yield table
