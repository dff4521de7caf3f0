"""A finished run's model, ready to use."""

import html
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import read
from acclimate.predicting import prediction
from acclimate.runs.run import Run, Which
from acclimate.saved.model_files import load_model

if TYPE_CHECKING:
    from torch import nn


class Classifier:
    """Get one from `acclimate.load`, `acclimate.adapt` or `acclimate.transfer`.

    Every method takes what the command takes, or an array or DataFrame.
    """

    def __init__(self, run: str | os.PathLike[str], model: Which = "delivered") -> None:
        self._run, self._which = Run(Path(run)), model
        self._model = load_model(self._run.model_folder(model))
        self._reading = Reading.of_run(self._run.record())
        self._scratch: object = None

    def __fspath__(self) -> str:
        """So that `audit`, `update` and `monitor` take a classifier for its run."""
        return os.fspath(self.folder)

    def __repr__(self) -> str:
        what = f"{len(self.classes)} classes" if self.classes else "a number"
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
        return list(self._model.classes)

    @property
    def summary(self) -> dict[str, Any]:
        """The run's summary.json: the verdict, its reasons and the estimated accuracy."""
        return self._run.summary().as_dict()

    @cached_property
    def module(self) -> "nn.Module":
        """Maps (N, C, S, S) floats in [0, 1], or (N, D) unscaled rows, to logits."""
        from acclimate.deep.network_encoder import as_network

        return as_network(self._model)

    def _read(self, given: Input, labelled: bool = False, label_column: str | None = None) -> Items:
        reading = self._reading
        if label_column:
            reading = reading.model_copy(update={"label_column": label_column})
        return read(given, labelled=labelled, reading=reading, like=self._model.layout.kind)

    def predict(
        self, inputs: Input, *, probabilities: bool = False, max_error: float | None = None
    ) -> pd.DataFrame:
        """Columns id, label and confidence, with one row for each readable item.

        Where the label is a number they are id, label, low and high.

        For a DataFrame, `id` is its id column or else its index, in the same type.
        `probabilities` adds p_CLASS for each class. `max_error` adds an action, "accept" or
        "review", and the result's `attrs["triage"]` says on what grounds.
        """
        return pd.concat(predicted(self, inputs, probabilities, max_error), ignore_index=True)

    def predict_proba(self, inputs: Input) -> np.ndarray:
        """(N, classes), in the row order of `predict`."""
        _need_classes(self, "predict_proba")
        return prediction.predictions_of(self._model, self._read(inputs)).values

    def embed(self, inputs: Input) -> np.ndarray:
        """The encoder's (N, D) features, in the row order of `predict`."""
        return prediction.features_of(self._model, self._read(inputs)).values

    def evaluate(
        self,
        labelled: Input,
        *,
        attack: str | None = None,
        epsilon: float | None = None,
        label_column: str | None = None,
        metric: str | None = None,
        positive: object = None,
    ) -> dict[str, Any]:
        """What `acclimate evaluate --json` prints."""
        from acclimate.predicting.evaluate import score

        items = self._read(labelled, True, label_column)
        under_attack = {}
        if attack is not None or epsilon is not None:
            from acclimate.predicting.robustness import attacked

            _need_classes(self, "--attack")
            under_attack = attacked(self._model, items, attack, epsilon)
        return score(self._model, items, metric, positive) | under_attack

    def export(self, out: str | os.PathLike[str]) -> float:
        """Write an ONNX file. Returns its largest difference in probability from this model."""
        from acclimate.exporting.onnx_file import export_onnx

        return export_onnx(self._model, self._run, Path(out))


def _need_classes(classifier: Classifier, what: str) -> None:
    if not classifier.classes:
        raise AcclimateError(f"{what} needs classes, and {classifier.folder} predicts a number.")


def predicted(
    classifier: Classifier, inputs: Input, probabilities: bool, max_error: float | None
) -> Iterator[pd.DataFrame]:
    """The rows of `Classifier.predict`, a part at a time."""
    model, reading = classifier._model, classifier._reading
    parts = prediction.predictions_in_parts(model, inputs, reading, probabilities)
    if max_error is None:
        return parts
    _need_classes(classifier, "--max-error")
    from acclimate.predicting.triage import with_actions

    return with_actions(parts, classifier._run, classifier._which, max_error)
