"""A finished run's model, ready to use."""

import html
import io
import os
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from acclimate.console import say
from acclimate.data.in_memory import is_one_row
from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.tables import is_among, listing
from acclimate.deploy.operating_point import OperatingPoint, Rule, check_has_classes
from acclimate.deploy.predictor import Predictor
from acclimate.deploy.requests import one_row
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import read, reader_of
from acclimate.models.model import Model
from acclimate.store.model_files import load_task
from acclimate.store.run import Run, Which

if TYPE_CHECKING:
    from torch import nn


class Classifier:
    """Get one from `acclimate.load`, `acclimate.adapt` or `acclimate.transfer`.

    Every method takes what the command takes, an array, a DataFrame, or one row as a dict. Threads
    may share a classifier, and a pickled one predicts without its run's folder.
    """

    def __init__(self, run: str | os.PathLike[str], model: Which = "delivered") -> None:
        self._run, self._which = Run(Path(run)), model
        self._predictor = Predictor.of_run(self._run, model)
        self._summary = self._run.summary()
        self._points: dict[Rule, tuple[int, Predictor]] = {}
        self._scratch: object = None

    def __fspath__(self) -> str:
        """So that `audit`, `update` and `monitor` take a classifier for its run."""
        return os.fspath(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        """A temporary run goes along whole, since its folder will not last."""
        state = vars(self) | {"_run": Run(self.folder.resolve()), "_points": dict(self._points)}
        state.pop("module", None)
        if self._scratch:
            with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
                for path in self.folder.rglob("*"):
                    archive.write(path, path.relative_to(self.folder))
            state["_scratch"] = packed.getvalue()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(packed := self._scratch, bytes):
            self._scratch = scratch = tempfile.TemporaryDirectory(prefix="acclimate-")
            zipfile.ZipFile(io.BytesIO(packed)).extractall(scratch.name)
            self._run = Run(Path(scratch.name))

    @property
    def _model(self) -> Model:
        return self._predictor.model

    def __repr__(self) -> str:
        what = f"{len(self._model.classes)} classes" if self._model.classes else "a number"
        return f"<Classifier of {what} from {self.folder}>"

    def _repr_html_(self) -> str | None:
        """For notebooks. The frame keeps the report's styles and the notebook's apart."""
        if not (report := self._run / "report.html").exists():
            return None
        page = html.escape(report.read_text("utf-8"))
        return (
            f'<iframe title="acclimate report" sandbox srcdoc="{page}" '
            'style="width: 100%; height: 720px; border: 0; resize: vertical"></iframe>'
        )

    @property
    def folder(self) -> Path:
        return self._run.folder

    @property
    def classes(self) -> list[str]:
        """In the column order of `predict_proba`. A regression has none, and raises."""
        check_has_classes(self._model, self._run, "The attribute `classes`")
        return list(self._model.classes)

    @property
    def summary(self) -> dict[str, Any]:
        """The run's summary.json: the verdict, its reasons and the estimated accuracy."""
        return (self._run.summary() if self._run.finished else self._summary).as_dict()

    @cached_property
    def module(self) -> "nn.Module":
        """Maps (N, C, S, S) floats in [0, 1], or (N, D) unscaled rows, to logits."""
        from acclimate.models.networks.embedder import as_network

        return as_network(self._model)

    def _quickly_read(self, given: Input) -> Input:
        reader = reader_of(self._model.layout.kind)
        if reader.item_in_each_row and is_one_row(given) and not is_among("path", given):
            return one_row(given, reader, self._predictor.reading)
        return given

    def _read(
        self,
        given: Input,
        labelled: bool = False,
        label_column: str | None = None,
        aside: str | None = None,
    ) -> Items:
        reading = self._predictor.reading
        if label_column:
            reading = reading.model_copy(update={"label_column": label_column})
        if aside:
            reading = reading.model_copy(update={"dropped": (*reading.dropped, aside)})
        given = given if labelled else self._quickly_read(given)
        return read(given, labelled=labelled, reading=reading, like=self._model.layout.kind)

    def _refuse_worse_model(self) -> None:
        if self._summary.own_model:  # An audit may since have shown the user's to be better.
            self._run.refuse_worse_model(self._which)

    def _at(self, rule: Rule) -> Predictor:
        """A rule is resolved once, and again when an audit has changed the run."""
        if not rule.flags and self._model.classes:
            return self._predictor
        known, predictor = self._points.get(rule, (0, None))
        written = (self._run / "summary.json").stat().st_mtime_ns if self._run.finished else known
        if predictor is None or written != known:
            if self._run.finished and not self._model.classes:  # An audit recalibrates intervals.
                task = load_task(self._run.model_folder(self._which))
                self._predictor = replace(self._predictor, model=replace(self._model, task=task))
            with self._predictor.turn():
                point = OperatingPoint.resolved(rule, self._run, self._which, self._model)
            self._points[rule] = written, (predictor := self._predictor.at(point))
            for note in point.notes:
                say(note)
        return predictor

    def predict(
        self,
        inputs: Input,
        *,
        probabilities: bool = False,
        threshold: float | None = None,
        flag_share: float | None = None,
        min_recall: float | None = None,
        positive: object = None,
        max_error: float | None = None,
        estimate: bool = False,
    ) -> pd.DataFrame:
        """Columns id, label and confidence, with one row for each readable item.

        Where the label is a number they are id, label, low and high. For a DataFrame, `id` is its
        id column or else its index, in the same type. `probabilities` adds p_CLASS for each class.

        The class `positive` is given from the probability `threshold` on, or from the one that on
        the run's target flags `flag_share` of the items or finds `min_recall` of that class.
        `max_error` adds an action, "accept" or "review". An audit makes `min_recall` and
        `max_error` into bounds, unless you ask for the `estimate`. The result's `attrs["flagging"]`
        and `attrs["triage"]` have each threshold and its grounds.
        """
        rule = Rule(threshold, flag_share, min_recall, max_error, positive, estimate)
        parts = list(predicted(self, inputs, probabilities, rule))
        return parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)

    def predict_proba(self, inputs: Input) -> np.ndarray:
        """(N, classes), in the row order of `predict`."""
        check_has_classes(self._model, self._run, "predict_proba")
        self._refuse_worse_model()
        return self._predictor.predictions(self._read(inputs)).values

    def embed(self, inputs: Input) -> np.ndarray:
        """The encoder's (N, D) features, in the row order of `predict`."""
        return self._predictor.features(self._read(inputs)).values

    def evaluate(
        self,
        labelled: Input,
        *,
        attack: str | None = None,
        epsilon: float | None = None,
        label_column: str | None = None,
        metric: str | None = None,
        positive: object = None,
        by: str | None = None,
    ) -> dict[str, Any]:
        """What `acclimate evaluate --json` prints. `by` names a column to score by subgroup."""
        from acclimate.deploy.evaluate import column_of, score

        items = self._read(labelled, True, label_column)
        cells = None if by is None else column_of(items, by)
        if by is not None and cells is None:  # A listing of files keeps only what is set aside.
            cells = column_of(self._read(labelled, True, label_column, by), by)
            if cells is None:
                has = f" It has {listing(items.margins.roles, 10)}." * bool(items.margins.roles)
                raise AcclimateError(f"--by names {by!r}, which is no column of {items.name}.{has}")
        under_attack = {}
        if attack is not None or epsilon is not None:
            from acclimate.deploy.robustness import attacked

            check_has_classes(self._model, self._run, "--attack")
            under_attack = attacked(self._model, items, attack, epsilon)
        with self._predictor.turn():
            return score(self._at(Rule()).model, items, metric, positive, cells) | under_attack

    def export(
        self,
        out: str | os.PathLike[str],
        *,
        format: str = "onnx",
        threshold: float | None = None,
        flag_share: float | None = None,
        min_recall: float | None = None,
        positive: object = None,
        max_error: float | None = None,
        estimate: bool = False,
    ) -> float:
        """Write an ONNX file or, with `format="mlflow"`, a folder, with a model card and a sample.

        The other keywords are those of `predict`, and their rule goes inside. Returns the export's
        largest difference in probability from this model.
        """
        if format == "onnx":
            from acclimate.deploy.export.onnx_file import export_onnx as write
        elif format == "mlflow":
            from acclimate.deploy.export.mlflow_model import export_mlflow as write
        else:
            raise AcclimateError(f"--format takes onnx or mlflow, not {format!r}.")
        self._refuse_worse_model()
        predictor = self._at(Rule(threshold, flag_share, min_recall, max_error, positive, estimate))
        with predictor.turn():
            return write(predictor, self._run, self._which, Path(out))


def predicted(
    classifier: Classifier, inputs: Input, probabilities: bool, rule: Rule
) -> Iterator[pd.DataFrame]:
    """The rows of `Classifier.predict`, a part at a time."""
    classifier._refuse_worse_model()
    return classifier._at(rule).tables(classifier._quickly_read(inputs), probabilities)
