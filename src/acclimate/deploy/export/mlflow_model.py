"""A model folder for MLflow. It holds acclimate's own files and code, and no pickle."""

import importlib.metadata
import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from acclimate.console import warn, warning_only_if
from acclimate.data.tables import read_predictions
from acclimate.deploy.export.model_card import json_text, listed, model_card
from acclimate.deploy.predictor import Predictor
from acclimate.deploy.requests import Endpoint, as_records
from acclimate.errors import AcclimateError
from acclimate.extras import silent_mlflow
from acclimate.files import write_text
from acclimate.models.user_estimator.storage import MODEL_LIBRARIES, TRUST, named_types
from acclimate.store.model_files import ESTIMATOR_FILE
from acclimate.store.run import Run, Which, refuse_own_file

# What another environment needs in order to open a model: packages by name, and copied code.

FOR_NETWORKS = {"torch", "torchvision", "timm", "huggingface-hub", "tokenizers"}
"""Requirements that a model without a network never imports."""
OPTIONAL = ("transformers", "soundfile", "pillow_heif", "openvino")
"""Required by a network if opening the model and answering has imported them."""
MLFLOW = "mlflow-skinny"
"""MLflow would otherwise add its full package, which rules out the newest pyarrow or pandas."""


@dataclass(frozen=True)
class Needs:
    requirements: list[str]
    """As installed here, where they are known to work together."""
    code: list[Path]
    """Packages that no index has. A name would fetch whatever a stranger has published under it."""


def _is_from_an_index(distribution: str) -> bool:
    """pip notes the address of what it installs from a folder or a URL. So does conda's build."""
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
            "Move that code into a module, and adapt again."
        )
    return Path(place)


def _of_estimator(packages: set[str], known: set[str]) -> tuple[set[str], list[Path]]:
    """Return the distributions that hold the packages, and the code of those that none holds."""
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


def needs_of(predictor: Predictor, model_folder: Path) -> Needs:
    """Return what the predictor needs. It must have answered once, which imports what it uses."""
    stated = importlib.metadata.requires("acclimate") or ()
    names = {_plain(re.split(r"[^\w.-]", line)[0]) for line in stated if "extra ==" not in line}
    theirs: set[str] = set()
    code: list[Path] = []
    if predictor.model.encoder.own:
        files = model_folder.glob(ESTIMATOR_FILE.format("*"))
        types = [name for file in files for name in named_types(file.read_bytes())]
        theirs, code = _of_estimator({name.partition(".")[0] for name in types}, names)
    if predictor.has_network:
        names |= {_plain(name) for name in OPTIONAL if name in sys.modules}
    else:
        names -= FOR_NETWORKS
    # Without a local build's mark, such as +cpu.
    versions = {name: importlib.metadata.version(name) for name in {MLFLOW, *names, *theirs}}
    pins = [f"{name}=={versions[name].partition('+')[0]}" for name in sorted(versions)]
    return Needs(pins, [Path(__file__).parents[2], *code])


# A model folder for MLflow. It holds acclimate's own files and code, and no pickle.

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
