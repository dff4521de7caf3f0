"""A model folder for MLflow. It holds acclimate's own files and code, and no pickle."""

import importlib.metadata
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn, warning_only_if
from acclimate.data.options import Reading
from acclimate.data.tables import read_predictions
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.export.model_card import json_text, listed, model_card
from acclimate.deploy.operating_point import OperatingPoint
from acclimate.deploy.requests import as_records
from acclimate.errors import AcclimateError
from acclimate.extras import EXTRAS, require, silent_mlflow
from acclimate.files import read_json, write_json, write_text
from acclimate.models.user_estimator.storage import MODEL_LIBRARIES, TRUST, named_types
from acclimate.store.model_files import ESTIMATOR_FILE, load_model
from acclimate.store.outputs import new_folder
from acclimate.store.run import Run, Which

CARD, REQUEST, ANSWER = "README.md", "sample_request.json", "sample_answer.json"
SETTINGS, MODEL = "predictor.json", "model"
"""What the folder's data consists of. Nothing else of the run is copied."""
USE = f"""\
```sh
mlflow models serve -m . --port 5000
curl http://127.0.0.1:5000/invocations -H 'Content-Type: application/json' -d @{REQUEST}
```

The sample request is made up, and `{ANSWER}` has its answer. In Python, pass a DataFrame to
`mlflow.pyfunc.load_model(FOLDER).predict`."""


def export_mlflow(endpoint: Endpoint, run: Run, which: Which, out: Path) -> float:
    """Write the folder, and return the largest difference from the model on the sample request.

    The folder gets its name only after it is complete and MLflow has opened it.
    """
    require("mlflow", "--format mlflow")
    with new_folder(out) as folder:
        return _write(endpoint, run, which, folder)


def _write(endpoint: Endpoint, run: Run, which: Which, folder: Path) -> float:
    mlflow = silent_mlflow()
    answer, _ = endpoint.answer(sent := endpoint.accepted(endpoint.example))
    data = folder.with_name("predictor")
    parts = {"reading": endpoint.reading, "point": endpoint.point}
    shutil.copytree(run.model_folder(which), data / MODEL)
    write_json(data / SETTINGS, {key: part.model_dump(mode="json") for key, part in parts.items()})
    requirements, code = _needs(endpoint, data / MODEL)
    signature = _signature(endpoint, answer, run)
    given = np.stack(sent) if signature.inputs.is_tensor_spec() else endpoint.example
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module=__name__,
        data_path=str(data),
        code_paths=list(map(str, code)),
        signature=signature,
        input_example=given,
        pip_requirements=requirements,
    )
    use = f"- Inputs: {listed(endpoint.example)}\n- Outputs: {listed(answer)}\n\n{USE}"
    if endpoint.model.encoder.user_estimator and (trusted := os.environ.get(TRUST)):
        use += f"\n\nBefore you load the model, set the environment variable `{TRUST}={trusted}`."
    write_text(folder / CARD, model_card(endpoint, run, which, use))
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


def _signature(endpoint: Endpoint, answer: pd.DataFrame, run: Run) -> Any:
    """Describe the inputs and outputs to MLflow.

    Columns are declared with `AnyType`. Otherwise MLflow would refuse an integer in a column of
    floats or of categories.
    """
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


def _has_text_ids(run: Run) -> bool:
    """Return whether reading the target's ids as numbers would change some, as it does 00390."""
    ids = read_predictions(run / "predictions.csv")["id"]
    return not ids.str.fullmatch(r"0|-?[1-9]\d{0,17}").all()


# What MLflow calls when it opens the folder


class _Pyfunc:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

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
    """Open the model. Exported folders name this function and module, so neither may be renamed."""
    saved = read_json(path := Path(data_path, SETTINGS))
    try:
        reading, point = Reading(**saved["reading"]), OperatingPoint(**saved["point"])
    except (ValueError, KeyError, TypeError) as error:
        raise AcclimateError(f"{path} is damaged. Export the model again.") from error
    return _Pyfunc(Endpoint(load_model(Path(data_path, MODEL)), reading).at(point))


# What another environment needs in order to open the model

FOR_EXPORT = {"onnx", "onnxmltools", "onnxruntime", "skl2onnx", "spox"}
"""Requirements that predicting never imports."""
OPTIONAL = ("transformers", "soundfile", "pillow_heif", "openvino")
"""A network needs these only if loading the model and predicting has imported them."""


def _needs(endpoint: Endpoint, model_folder: Path) -> tuple[list[str], list[Path]]:
    """Return the requirements, pinned as they are installed here, and the code to copy.

    Code that did not come from a package index is copied, because installing it by name would fetch
    whatever a stranger has published under that name. The endpoint must already have predicted
    once, so that the libraries which it uses have been imported.
    """
    stated = importlib.metadata.requires("acclimate") or ()
    names = {_plain(re.split(r"[^\w.-]", line)[0]) for line in stated if "extra ==" not in line}
    for_networks = set(map(_plain, [*EXTRAS["torch"], *(sys.modules.keys() & OPTIONAL)]))
    names = (names | for_networks if endpoint.has_network else names - for_networks) - FOR_EXPORT
    estimator = endpoint.model.encoder.user_estimator
    files = model_folder.glob(ESTIMATOR_FILE.format("*")) if estimator else ()
    types = [name for file in files for name in named_types(file.read_bytes())]
    theirs, code = _of_estimator({name.partition(".")[0] for name in types}, names)
    # MLflow would otherwise add its full package, which rules out the newest pyarrow or pandas.
    names |= {"mlflow-skinny", *theirs}
    # Without a local build's mark, such as +cpu.
    pins = [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in names]
    return sorted(pins), [Path(__file__).parents[2], *code]


def _of_estimator(packages: set[str], known: set[str]) -> tuple[set[str], list[Path]]:
    """Return the distributions to install for these packages, and the paths of those to copy."""
    holders, names, code = importlib.metadata.packages_distributions(), set[str](), []
    waiting, seen = sorted(packages), {"acclimate", *sys.stdlib_module_names}
    while waiting:
        if (package := waiting.pop()) in seen or package not in sys.modules:
            continue
        seen.add(package)
        held = {_plain(name) for name in holders.get(package, ())}
        if package in MODEL_LIBRARIES or held & known or any(map(_is_from_an_index, held)):
            names |= held
        else:
            code.append(_location(package))
            waiting += _packages_used_by(package)
    return names, code


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _is_from_an_index(distribution: str) -> bool:
    """Return whether the distribution was installed by name, from a package index.

    pip writes direct_url.json for anything that it installs from a folder or a URL. conda's
    packages have that file too, although they do come from an index.
    """
    installed = importlib.metadata.distribution(distribution)
    installer = (installed.read_text("INSTALLER") or "").strip()
    return installer == "conda" or bool(installer and not installed.read_text("direct_url.json"))


def _packages_used_by(package: str) -> Iterator[str]:
    """Yield the top-level packages that the package's modules have imported something from."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package:
            for value in vars(module).values():
                is_module = isinstance(value, ModuleType)
                home = value.__name__ if is_module else getattr(value, "__module__", None)
                if isinstance(home, str):
                    yield home.partition(".")[0]


def _location(package: str) -> Path:
    module = sys.modules[package]
    place = next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None))
    if package == "__main__" or place is None:
        raise AcclimateError(
            "Your estimator uses code from your script or notebook, which MLflow could not import. "
            "Move that code into a module, and run adapt again."
        )
    return Path(place)
