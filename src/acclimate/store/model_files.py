"""A model as it is stored: a description, named arrays and texts, and any estimator of the user's.

On disk these are model.json, weights.safetensors, trees-*.txt and estimator-*.skops, in one folder.
A pickle holds the same parts as plain values, so that it names none of acclimate's inner classes.
"""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from acclimate import files
from acclimate.errors import AcclimateError, explained
from acclimate.extras import require
from acclimate.modalities.reading import modality_of
from acclimate.models.formats import NO_NETWORK, Architecture, InputFormat
from acclimate.models.heads import all_values, description, rebuilt
from acclimate.models.model import Encoder, Identity, Model
from acclimate.models.networks import hardware
from acclimate.models.networks.hardware import EAGER, Runtime
from acclimate.models.tasks.base import Task
from acclimate.models.tasks.classification import Classification
from acclimate.models.tasks.metrics import LIKELIEST, Decision
from acclimate.models.tasks.regression import Regression
from acclimate.models.user_estimator.index_checks import Damaged, check_lightgbm
from acclimate.settings import Settings
from acclimate.store import migrate

MODEL_FORMAT = 2
HEAD, CLASS_VECTORS = "head.", "class_vectors."
TREES_FILE, ESTIMATOR_FILE = "trees-{}.txt", "estimator-{}.skops"


class _Description(Settings):
    """The content of model.json."""

    format_version: int = MODEL_FORMAT
    classes: tuple[str, ...]
    inputs: dict[str, Any]
    architecture: Architecture
    head: dict[str, Any]
    texts: dict[str, str] = Field(default_factory=dict)
    """For each text of the head, the file that holds it."""
    encoder_is_pretrained: bool
    decision: Decision = LIKELIEST
    regression: Regression | None = None
    runtime: Runtime = EAGER
    estimator: dict[str, Any] | None = None
    """The `file` and the `usage` of the user's estimator."""

    @property
    def task(self) -> Task:
        return self.regression or Classification(self.classes, self.decision)

    @property
    def layout(self) -> InputFormat:
        return modality_of(self.inputs["kind"]).Format.model_validate(self.inputs)

    def save(self, folder: Path, **changes: Any) -> None:
        content = self.model_copy(update=changes).model_dump(mode="json")
        files.write_json(folder / "model.json", content)


# Between a model and its parts.


def model_parts(model: Model) -> dict[str, Any]:
    """Return a model as plain values: a `description`, `values` and the user's `estimator`."""
    encoder, estimator = model.encoder, model.encoder.user_estimator
    described = _Description(
        **model.task.saved(),
        inputs=model.layout.model_dump(mode="json"),
        architecture=encoder.architecture,
        head=description(model.head),
        encoder_is_pretrained=encoder.is_pretrained,
        runtime=encoder.runtime,
        estimator=estimator and {"usage": estimator.usage},
    )
    vectors = {CLASS_VECTORS + name: vector for name, vector in encoder.class_vectors.items()}
    return {
        "description": described.model_dump(),
        "values": encoder.weights() | all_values(model.head, HEAD) | vectors,
        "estimator": estimator and estimator.fitted,
    }


def model_from_parts(parts: dict[str, Any]) -> Model:
    """Rebuild a model from what `model_parts` returned, in this release or in an earlier one."""
    files.check_version(parts["description"]["format_version"], "The pickle", MODEL_FORMAT)
    saved = _Description.model_validate(migrate.model_description(parts["description"]))
    values, is_plain = parts["values"], saved.architecture == NO_NETWORK
    migrate.head(saved.head, values, HEAD)
    encoder = Identity(saved.layout) if is_plain else _network_encoder(saved, values)
    encoder.class_vectors = files.section(values, CLASS_VECTORS)
    if saved.estimator:
        from acclimate.models.user_estimator import estimator  # It imports scikit-learn.

        usage = estimator.Usage.model_validate(saved.estimator["usage"])
        fitted = estimator.FittedEstimator(parts["estimator"], usage)
        encoder = estimator.WithEstimatorScores(encoder, fitted)
    return Model(encoder, rebuilt(saved.head, values, HEAD), saved.task)


def _network_encoder(saved: _Description, values: dict[str, Any]) -> Encoder:
    require("torch", "This model")
    import torch

    from acclimate.models.networks.embedder import NetworkEncoder
    from acclimate.models.networks.network import Network

    architecture, layout = saved.architecture, saved.layout
    encoders = modality_of(layout.kind).encoders
    # Building draws random weights, which must not disturb the caller's generator.
    with hardware.seeded():
        network = Network(layout, architecture, encoders.build(architecture, layout), saved.classes)
    names = [name for name in values if not name.startswith((HEAD, CLASS_VECTORS))]
    weights = {name: torch.from_numpy(np.require(values[name], None, "W")) for name in names}
    network.load_state_dict(weights | network.head.state_dict(prefix=HEAD))
    network.encoder_is_pretrained, network.runtime = saved.encoder_is_pretrained, saved.runtime
    network.item_cost = partial(encoders.cost, architecture, layout)
    hardware.place(network, hardware.pick_device())
    return NetworkEncoder(network)


# Between those parts and a folder. Trees and estimators are named by their checksums.


def _file_name(content: bytes, pattern: str) -> str:
    return pattern.format(hashlib.sha256(content).hexdigest()[:16])


def _written(folder: Path, content: bytes, pattern: str) -> str:
    """Write a file, and return its name."""
    files.write_bytes(folder / (name := _file_name(content, pattern)), content)
    return name


def _read(folder: Path, name: str, pattern: str) -> bytes:
    path = folder / Path(name).name
    if not path.is_file() or _file_name(content := path.read_bytes(), pattern) != name:
        raise AcclimateError(f"{path} is missing or damaged. {files.RESTORE}")
    return content


def _read_description(folder: Path, checks_inputs: bool = True) -> _Description:
    content = files.read_json(path := folder / "model.json", MODEL_FORMAT)
    try:
        saved = _Description.model_validate(migrate.model_description(content))
        # Only its modality can check that `inputs` is valid, and that may have to import torch.
        _ = checks_inputs and saved.layout
    except (ValidationError, KeyError, TypeError) as error:
        raise AcclimateError(f"{path} is damaged. {files.RESTORE}") from error
    return saved


def save_model(model: Model, folder: Path) -> None:
    parts = model_parts(model)
    values, saved = parts["values"], _Description.model_validate(parts["description"])
    texts = {name: values.pop(name) for name in list(values) if isinstance(values[name], str)}
    names = {name: _written(folder, text.encode(), TREES_FILE) for name, text in texts.items()}
    if saved.estimator:
        from acclimate.models.user_estimator.storage import dumped

        saved.estimator["file"] = _written(folder, dumped(parts["estimator"]), ESTIMATOR_FILE)
    files.save_arrays(folder / "weights.safetensors", values, {})
    saved.save(folder, texts=names)


def load_model(folder: Path) -> Model:
    """Open a model's folder. Any of its files may be damaged, so each is checked."""
    saved, estimator = _read_description(folder), None
    values: dict[str, Any] = files.load_arrays(folder / "weights.safetensors")[0]
    for name, file in saved.texts.items():
        values[name] = _read(folder, file, TREES_FILE).decode(errors="replace")
        try:
            check_lightgbm(values[name])
        except Damaged as error:
            raise AcclimateError(f"{folder / file} is damaged: {error}. {files.RESTORE}") from error
    problem = f"The model in {folder} cannot be built from its weights and its model.json."
    with explained(problem, (RuntimeError, LookupError, TypeError, ValueError)):
        if saved.estimator:
            from acclimate.models.user_estimator.storage import loaded

            file = saved.estimator["file"]
            remedy = "Install the versions of its libraries that the run's summary.json lists."
            estimator = loaded(_read(folder, file, ESTIMATOR_FILE), str(folder / file), remedy)
        parts = {"description": saved.model_dump(), "values": values, "estimator": estimator}
        model = model_from_parts(parts)
        if model.on_features(np.zeros((1, model.encoder.width))).shape != (1, model.task.outputs):
            raise ValueError("the head has the wrong number of outputs")
    return model


def load_layout(folder: Path) -> InputFormat:
    return _read_description(folder).layout


def load_task(folder: Path) -> Task:
    return _read_description(folder, checks_inputs=False).task


def save_task(task: Task, folder: Path) -> None:
    """Replace the task of the model in `folder`."""
    _read_description(folder, checks_inputs=False).save(folder, **task.saved())
