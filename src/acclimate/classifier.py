"""`Predictor`: a finished run's model, as Python programs use it.

The module keeps the class's original name, because pickles refer to it.
"""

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

from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.options import Reading
from acclimate.data.tables import listing
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.operating_point import OperatingPoint, Rule, check_has_classes
from acclimate.errors import AcclimateError
from acclimate.extras import require
from acclimate.modalities.prediction import features_of
from acclimate.modalities.reading import read
from acclimate.models.model import Model
from acclimate.models.tasks.regression import Regression
from acclimate.store import migrate
from acclimate.store.model_files import load_task, model_from_parts, model_parts
from acclimate.store.run import Run, Which
from acclimate.store.summary import Summary

if TYPE_CHECKING:
    from torch import nn

migrate.accept_pickles()


class Predictor:
    """The model of a finished run. It predicts either classes or a number.

    Get one from `acclimate.load`, `acclimate.adapt` or `acclimate.transfer`. `Classifier` is
    another name for this class.

    Its methods take a path as the command does, an array, a DataFrame, or one row as a dict.
    Several threads may share one predictor. A pickled predictor can predict without its run's
    folder.
    """

    def __init__(self, run: str | os.PathLike[str], model: Which = "delivered") -> None:
        self._run, self._which = Run(Path(run)), model
        self._summary, self._written = self._run.summary(), self._run.written
        self._endpoint = Endpoint.of_run(self._run, model)
        self._at_rule: dict[Rule, Endpoint] = {}
        self._scratch: object = None
        """The run's folder if it is temporary. It is deleted together with this predictor."""

    def __fspath__(self) -> str:
        """Return the run's folder, so that `audit`, `update` and `monitor` accept a predictor."""
        return os.fspath(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state in the formats that runs are stored in, so later releases can read it.

        A temporary run is included in full, because its folder will be deleted.
        """
        packed = io.BytesIO()
        if self._scratch:
            with zipfile.ZipFile(packed, "w") as archive:
                for path in self.folder.rglob("*"):
                    archive.write(path, path.relative_to(self.folder))
        resolved = self._at_rule.copy().items()  # Another thread may be adding a rule.
        return {
            "run": str(self.folder.resolve()),
            "archive": packed.getvalue(),
            "which": self._which,
            "written": self._written,
            "summary": self._summary.as_dict(),
            "model": model_parts(self._model),
            "reading": self._endpoint.reading.model_dump(),
            "points": [(vars(rule), at.point.model_dump()) for rule, at in resolved],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate.predictor_state(state)
        self._run, self._which, self._scratch = Run(Path(state["run"])), state["which"], None
        if state["archive"]:
            self._scratch = scratch = tempfile.TemporaryDirectory(prefix="acclimate-")
            zipfile.ZipFile(io.BytesIO(state["archive"])).extractall(scratch.name)
            self._run = Run(Path(scratch.name))
        self._summary = Summary(**migrate.summary(state["summary"]))
        self._written = state["written"]
        self._endpoint = Endpoint(model_from_parts(state["model"]), Reading(**state["reading"]))
        self._at_rule = {
            Rule(**rule): self._endpoint.at(OperatingPoint(**point))
            for rule, point in state["points"]
        }

    def __repr__(self) -> str:
        what = f"{len(self._model.classes)} classes" if self._model.classes else "a number"
        return f"<Predictor of {what} from {self.folder}>"

    def _repr_html_(self) -> str | None:
        """Show the report in a notebook. The frame keeps its styles and the notebook's apart."""
        if not (report := self._run / "report.html").exists():
            return None
        page = html.escape(report.read_text("utf-8"))
        return (
            f'<iframe title="acclimate report" sandbox srcdoc="{page}" '
            'style="width: 100%; height: 720px; border: 0; resize: vertical"></iframe>'
        )

    @property
    def _model(self) -> Model:
        return self._endpoint.model

    @property
    def folder(self) -> Path:
        """The run's folder."""
        return self._run.folder

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the columns of `predict_proba`.

        A model that predicts a number has no classes, and raises an error.
        """
        check_has_classes(self._model, self._run, "The attribute `classes`")
        return list(self._model.classes)

    @property
    def summary(self) -> dict[str, Any]:
        """The run's summary.json: the verdict, its reasons and the estimated accuracy."""
        return (self._run.summary() if self._run.finished else self._summary).as_dict()

    @cached_property
    def module(self) -> "nn.Module":
        """The model as a PyTorch module that returns logits.

        It takes (N, C, S, S) images with values from 0 to 1, or (N, D) rows that are not scaled.
        """
        require("torch", "The attribute `module`")
        from acclimate.models.networks.embedder import as_network

        return as_network(self._model)

    def _read(self, given: Input, labelled: bool = False, **options: Any) -> Items:
        reading = self._endpoint.reading.model_copy(update=options)
        given = given if labelled else self._endpoint.with_dict_read(given)
        return read(given, labelled=labelled, reading=reading, like=self._model.layout.kind)

    def _at(self, rule: Rule) -> Endpoint:
        """Return the model with the rule's thresholds, which are computed once and remembered.

        They are computed again after an audit, which also recalibrates a regression's intervals.
        """
        if (written := self._run.written) not in (None, self._written):
            if isinstance(before := self._model.task, Regression):
                task = load_task(self._run.model_folder(self._which))
                # The folder may now hold another run, whose labels have a different scale.
                if isinstance(task, Regression) and task.transform == before.transform:
                    self._endpoint = replace(self._endpoint, model=replace(self._model, task=task))
            self._at_rule, self._written = {}, written
        if (endpoint := self._at_rule.get(rule)) is None:
            with self._endpoint.lock():
                point = OperatingPoint.resolved(rule, self._run, self._which, self._model)
            endpoint = self._at_rule[rule] = self._endpoint.at(point)
        return endpoint

    def _refuse_worse_model(self) -> None:
        if self._summary.own_model:  # A later audit may have shown that the user's model is better.
            self._run.refuse_worse_model(self._which)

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
        """Return a table with the columns id, label and confidence: one row for each readable item.

        If the model predicts a number, the columns are id, label, low and high, where low and high
        are the ends of the prediction interval. For a DataFrame, `id` holds the values of its id
        column, or else its index, with their type unchanged. `probabilities=True` adds a column
        p_CLASS for each class.

        To flag items as the class `positive`, give one of three keywords. `threshold` is the lowest
        probability that is flagged. `flag_share` sets the threshold that flags this share of the
        run's target. `min_recall` sets the threshold that finds this share of the positive class
        in the run's target.

        `max_error` adds a column `action`, which is "accept" or "review". The most confident
        predictions are accepted, so that at most this share of them is wrong.

        Without an audit, `min_recall` and `max_error` are only estimates. An audit with enough
        labels guarantees them with 90% confidence, unless you pass `estimate=True`. The result's
        `attrs["flagging"]` and `attrs["triage"]` hold each threshold and a note that explains it.
        """
        rule = Rule(threshold, flag_share, min_recall, max_error, positive, estimate)
        parts = list(predicted(self, inputs, probabilities, rule))
        return parts[0] if len(parts) == 1 else pd.concat(parts, ignore_index=True)

    def predict_proba(self, inputs: Input) -> np.ndarray:
        """Return (N, classes) probabilities, in the row order of `predict`."""
        check_has_classes(self._model, self._run, "predict_proba")
        self._refuse_worse_model()
        if row := self._endpoint.single_row(inputs):
            return self._model.on_features(row.features[None])
        return self._endpoint.predictions(self._read(inputs)).values

    def embed(self, inputs: Input) -> np.ndarray:
        """Return the encoder's (N, D) features, in the row order of `predict`."""
        items = self._read(inputs)
        with self._endpoint.lock():
            return features_of(self._model, items).values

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
        """Score the model on labelled data, and return what `acclimate evaluate --json` prints.

        `by` names a column. Each of its values is then also scored as a subgroup.
        """
        from acclimate.deploy.evaluate import attacked, column_of, score

        options = {"label_column": label_column} if label_column else {}
        items, cells, under_attack = self._read(labelled, True, **options), None, {}
        if by is not None and (cells := column_of(items, by)) is None:
            # A table that lists files keeps only the columns that are set aside.
            dropped = (*self._endpoint.reading.dropped, by)
            cells = column_of(self._read(labelled, True, dropped=dropped, **options), by)
            if cells is None:
                has = f" It has {listing(items.metadata.roles, 10)}." * bool(items.metadata.roles)
                raise AcclimateError(f"--by names {by!r}, but {items.name} lacks that column.{has}")
        if attack is not None or epsilon is not None:
            check_has_classes(self._model, self._run, "--attack")
            under_attack = attacked(self._model, items, attack, epsilon)
        with self._endpoint.lock():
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
        """Export the model, to run it without its run's folder.

        By default this writes an ONNX file, and with `format="mlflow"` a folder for MLflow. Both
        come with a model card and a sample input. `format="torch"` writes a folder with the
        `network` that you gave to `adapt`, in the form that it came in.

        The other keywords are those of `predict`, and the export applies their thresholds itself.
        The export is tested against this model, and the result is the largest difference that was
        found between their probabilities.
        """
        if format == "onnx":
            from acclimate.deploy.export.onnx_file import export_onnx as write
        elif format == "mlflow":
            from acclimate.deploy.export.mlflow_model import export_mlflow as write
        elif format == "torch":
            from acclimate.deploy.export.checkpoint import export_checkpoint as write
        else:
            raise AcclimateError(f"--format takes onnx, mlflow or torch, not {format!r}.")
        self._refuse_worse_model()
        endpoint = self._at(Rule(threshold, flag_share, min_recall, max_error, positive, estimate))
        with endpoint.lock():
            return write(endpoint, self._run, self._which, Path(out))


Classifier = Predictor


def predicted(
    predictor: Predictor, inputs: Input, probabilities: bool, rule: Rule
) -> Iterator[pd.DataFrame]:
    """Return the rows of `Predictor.predict` a part at a time, for an input too large to hold."""
    predictor._refuse_worse_model()
    return predictor._at(rule).tables(inputs, probabilities)
