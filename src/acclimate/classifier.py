"""`Predictor`: a finished run's model, as Python programs use it.

Pickles name this module, so it keeps the class's first name.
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
    """A finished run's model, for classes or for a number.

    Get one from `acclimate.load`, `acclimate.adapt` or `acclimate.transfer`. `Classifier` is
    another name for this class.

    Every method takes what the command takes, an array, a DataFrame, or one row as a dict. Threads
    may share a predictor, and a pickled one predicts without its run's folder.
    """

    def __init__(self, run: str | os.PathLike[str], model: Which = "delivered") -> None:
        self._run, self._which = Run(Path(run)), model
        self._summary, self._written = self._run.summary(), self._run.written
        self._endpoint = Endpoint.of_run(self._run, model)
        self._at_rule: dict[Rule, Endpoint] = {}
        self._scratch: object = None
        """The run's folder if it is temporary. It lasts as long as this refers to it."""

    def __fspath__(self) -> str:
        """Let `audit`, `update` and `monitor` take a predictor for its run."""
        return os.fspath(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        """Return stored formats only, which any later release can read.

        A temporary run goes along whole, since its folder will not last.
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
        return self._run.folder

    @property
    def classes(self) -> list[str]:
        """The names, in the column order of `predict_proba`. A regression has none, and raises."""
        check_has_classes(self._model, self._run, "The attribute `classes`")
        return list(self._model.classes)

    @property
    def summary(self) -> dict[str, Any]:
        """The run's summary.json: the verdict, its reasons and the estimated accuracy."""
        return (self._run.summary() if self._run.finished else self._summary).as_dict()

    @cached_property
    def module(self) -> "nn.Module":
        """Maps (N, C, S, S) floats in [0, 1], or (N, D) unscaled rows, to logits."""
        require("torch", "The attribute `module`")
        from acclimate.models.networks.embedder import as_network

        return as_network(self._model)

    def _read(self, given: Input, labelled: bool = False, **options: Any) -> Items:
        reading = self._endpoint.reading.model_copy(update=options)
        given = given if labelled else self._endpoint.with_dict_read(given)
        return read(given, labelled=labelled, reading=reading, like=self._model.layout.kind)

    def _at(self, rule: Rule) -> Endpoint:
        """Return the model at a rule's operating point, which is worked out once.

        An audit of the run may move that point, and recalibrates a number's intervals.
        """
        if (written := self._run.written) not in (None, self._written):
            if isinstance(before := self._model.task, Regression):
                task = load_task(self._run.model_folder(self._which))
                # The folder may since have been given to another run, whose scale is not ours.
                if isinstance(task, Regression) and task.transform == before.transform:
                    self._endpoint = replace(self._endpoint, model=replace(self._model, task=task))
            self._at_rule, self._written = {}, written
        if (endpoint := self._at_rule.get(rule)) is None:
            with self._endpoint.turn():
                point = OperatingPoint.resolved(rule, self._run, self._which, self._model)
            endpoint = self._at_rule[rule] = self._endpoint.at(point)
        return endpoint

    def _refuse_worse_model(self) -> None:
        if self._summary.own_model:  # An audit may since have shown the user's to be better.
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
        """Return the columns id, label and confidence, with one row for each readable item.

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
        """Return (N, classes) probabilities, in the row order of `predict`."""
        check_has_classes(self._model, self._run, "predict_proba")
        self._refuse_worse_model()
        if row := self._endpoint.single_row(inputs):
            return self._model.on_features(row.features[None])
        return self._endpoint.predictions(self._read(inputs)).values

    def embed(self, inputs: Input) -> np.ndarray:
        """Return the encoder's (N, D) features, in the row order of `predict`."""
        items = self._read(inputs)
        with self._endpoint.turn():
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
        """Return what `acclimate evaluate --json` prints. `by` names a column of subgroups."""
        from acclimate.deploy.evaluate import attacked, column_of, score

        options = {"label_column": label_column} if label_column else {}
        items, cells, under_attack = self._read(labelled, True, **options), None, {}
        if by is not None and (cells := column_of(items, by)) is None:
            # A table that lists files keeps only the columns that are set aside.
            dropped = (*self._endpoint.reading.dropped, by)
            cells = column_of(self._read(labelled, True, dropped=dropped, **options), by)
            if cells is None:
                has = f" It has {listing(items.metadata.roles, 10)}." * bool(items.metadata.roles)
                raise AcclimateError(f"--by names {by!r}, which is no column of {items.name}.{has}")
        if attack is not None or epsilon is not None:
            check_has_classes(self._model, self._run, "--attack")
            under_attack = attacked(self._model, items, attack, epsilon)
        with self._endpoint.turn():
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

        `format="torch"` writes a folder with the `network` of `adapt`, in the form that it came in.
        The other keywords are those of `predict`, and their rule goes inside. Returns the export's
        largest difference in probability from this model.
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
        with endpoint.turn():
            return write(endpoint, self._run, self._which, Path(out))


Classifier = Predictor


def predicted(
    predictor: Predictor, inputs: Input, probabilities: bool, rule: Rule
) -> Iterator[pd.DataFrame]:
    """Return the rows of `Predictor.predict` a part at a time, for an input too large to hold."""
    predictor._refuse_worse_model()
    return predictor._at(rule).tables(inputs, probabilities)
