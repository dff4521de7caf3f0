"""A model folder for MLflow. It holds acclimate's own files and code, and no pickle."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.exporting.model_card import json_text, listed, model_card
from acclimate.exporting.requirements import needs_of
from acclimate.predicting.predictor import Predictor
from acclimate.predicting.requests import Endpoint, as_records
from acclimate.runs.files import write_text
from acclimate.runs.own_files import refuse_own_file
from acclimate.runs.run import Run, Which
from acclimate.runtime.progress import warn, warning_only_if
from acclimate.runtime.telemetry import silent_mlflow
from acclimate.saved.estimator_files import TRUST

CARD, REQUEST, ANSWER = "README.md", "sample_request.json", "sample_answer.json"
USE = f"""\
```sh
mlflow models serve -m . --port 5000
curl http://127.0.0.1:5000/invocations -H 'Content-Type: application/json' -d @{REQUEST}
```

The sample is made up, and its answer is in `{ANSWER}`. In Python, give a DataFrame to
`mlflow.pyfunc.load_model(FOLDER).predict`."""


class _Pyfunc:
    def __init__(self, predictor: Predictor) -> None:
        self._endpoint = Endpoint(predictor)

    def predict(self, model_input: Any, params: Any = None) -> pd.DataFrame:
        from mlflow.exceptions import MlflowException

        sent = model_input if isinstance(model_input, pd.DataFrame) else list(model_input)
        try:
            table, warnings = self._endpoint.answer(self._endpoint.accepted(sent))
        except AcclimateError as error:  # MLflow's server hides any other error's message.
            raise MlflowException.invalid_parameter_value(str(error)) from error
        for message in warnings:
            warn(message)
        return table


def _load_pyfunc(data_path: str) -> _Pyfunc:
    """MLflow calls this by name, and exported models name this module. Neither may be renamed."""
    return _Pyfunc(Predictor.load(Path(data_path)))


def _has_text_ids(run: Run) -> bool:
    """Return whether reading the target's ids as numbers would change some, as it does 00390."""
    ids = read_predictions(run / "predictions.csv")["id"]
    return not ids.str.fullmatch(r"0|-?[1-9]\d{0,17}").all()


def _signature(endpoint: Endpoint, answer: pd.DataFrame, run: Run) -> Any:
    """A column may be of any type, or MLflow would refuse 3 for a number and 7 for a category."""
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec

    example, reading = endpoint.example, endpoint.reading
    first, names = example.iloc[0, 0], list(example.columns)
    inputs: list[Any]
    if isinstance(first, np.ndarray):
        inputs = [TensorSpec(np.dtype(np.float32), (-1, len(first), -1))]
    elif isinstance(first, bytes):
        inputs = [ColSpec("binary", names[0])]
    elif all(map(str.isdigit, names)):
        inputs = [ColSpec(AnyType()) for _ in names]
    else:  # MLflow drops every column that is not named here.
        inputs = [ColSpec(AnyType(), name) for name in names]
        if reading.id_column and reading.id_column not in names:
            kind = "string" if _has_text_ids(run) else AnyType()
            inputs.append(ColSpec(kind, reading.id_column, required=False))
    types = {name: "double" if answer[name].dtype.kind == "f" else "string" for name in answer}
    # Spark builds its result from these, and cannot do so from AnyType. MLflow does not cast them.
    types["id"] = "string" if reading.id_column else "long"
    outputs: list[Any] = [ColSpec(kind, name) for name, kind in types.items()]
    return ModelSignature(Schema(inputs), Schema(outputs))


def _check_out(out: Path) -> None:
    refuse_own_file(out)
    if not importlib.util.find_spec("mlflow"):
        raise AcclimateError("--format mlflow needs acclimate's 'mlflow' extra. Install it.")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise AcclimateError(f"{out} is not a new or empty folder. Choose another --out.")


def _write(predictor: Predictor, run: Run, which: Which, scratch: Path) -> float:
    mlflow, endpoint, folder = silent_mlflow(), Endpoint(predictor), scratch / "exported"
    answer, _ = endpoint.answer(sent := endpoint.accepted(endpoint.example))
    predictor.save(data := scratch / "predictor", run.model_folder(which))
    needs = needs_of(predictor, run.model_folder(which))
    signature = _signature(endpoint, answer, run)
    given = np.stack(sent) if signature.inputs.is_tensor_spec() else endpoint.example
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module=__name__,
        data_path=str(data),
        code_paths=list(map(str, needs.code)),
        signature=signature,
        input_example=given,
        pip_requirements=needs.requirements,
    )
    inputs = listed(list(map(str, endpoint.example.columns)))
    use = f"- Inputs: {inputs}\n- Outputs: {listed(list(answer.columns))}\n\n{USE}"
    if predictor.model.encoder.own and (trusted := os.environ.get(TRUST)):
        use += f"\n\nWherever the model is opened, set `{TRUST}={trusted}`."
    write_text(folder / CARD, model_card(predictor, run, which, use))
    write_text(folder / REQUEST, json_text(endpoint.sample_request()))
    write_text(folder / ANSWER, json_text({"predictions": as_records(answer)}))

    places = list(sys.path)
    try:
        with warning_only_if(lambda _: False):
            again = mlflow.pyfunc.load_model(str(folder)).predict(given)
    finally:
        sys.path[:] = places  # MLflow puts the folder's code first.
    numbers = answer.select_dtypes("floating").columns
    return float((again[numbers] - answer[numbers]).abs().max(axis=None))


def export_mlflow(predictor: Predictor, run: Run, which: Which, out: Path) -> float:
    """The folder appears whole, once MLflow has opened it and answered its sample."""
    _check_out(out)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out.resolve().parent) as scratch:
            difference = _write(predictor, run, which, Path(scratch))
            if out.exists():
                out.resolve().rmdir()
            Path(scratch, "exported").rename(out.resolve())
    except OSError as error:
        raise AcclimateError(f"Cannot write {out}: {error.strerror or error}.") from error
    return difference
