"""A model on disk: model.json, weights.safetensors and any trees' text, in one folder."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from acclimate.compute import EAGER, Runtime
from acclimate.errors import AcclimateError
from acclimate.files import (
    RESTORE,
    load_arrays,
    read_json,
    save_arrays,
    section,
    write_bytes,
    write_json,
)
from acclimate.modalities.reading import modality_of
from acclimate.models.formats import NO_NETWORK, Architecture, InputFormat
from acclimate.models.heads import all_values, description, rebuilt
from acclimate.models.model import Encoder, Identity, Model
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
    format_version: int = MODEL_FORMAT
    classes: tuple[str, ...]
    inputs: dict[str, Any]
    architecture: Architecture
    head: dict[str, Any]
    texts: dict[str, str] = Field(default_factory=dict)
    """For each text of the head, the file that holds it, which is named by its checksum."""
    encoder_is_pretrained: bool
    decision: Decision = LIKELIEST
    regression: Regression | None = None
    runtime: Runtime = EAGER
    estimator: dict[str, Any] | None = None
    """The user's own: its file, which is named by its checksum, and its usage."""

    @property
    def task(self) -> Task:
        return self.regression or Classification(self.classes, self.decision)

    def save(self, folder: Path) -> None:
        write_json(folder / "model.json", self.model_dump(mode="json"))


def _file_name(content: bytes, pattern: str) -> str:
    return pattern.format(hashlib.sha256(content).hexdigest()[:16])


def _written(folder: Path, content: bytes, pattern: str) -> str:
    write_bytes(folder / (name := _file_name(content, pattern)), content)
    return name


def _read(folder: Path, name: str, pattern: str) -> bytes:
    path = folder / Path(name).name
    if not path.is_file() or _file_name(content := path.read_bytes(), pattern) != name:
        raise AcclimateError(f"{path} is missing or damaged. {RESTORE}")
    return content


def _read_trees(folder: Path, name: str) -> str:
    content = _read(folder, name, TREES_FILE)
    try:
        check_lightgbm(text := content.decode(errors="replace"))
    except Damaged as error:
        raise AcclimateError(f"{folder / name} is damaged: {error}. {RESTORE}") from error
    return text


def _saved_estimator(encoder: Encoder, folder: Path) -> dict[str, Any] | None:
    if (own := encoder.own) is None:
        return None
    from acclimate.models.user_estimator.storage import dumped

    file = _written(folder, dumped(own.fitted), ESTIMATOR_FILE)
    return {"file": file, "usage": own.usage.model_dump(mode="json")}


def _with_estimator(encoder: Encoder, saved: dict[str, Any], folder: Path) -> Encoder:
    from acclimate.models.user_estimator.estimator import OwnEstimator, Usage, WithOwnScores
    from acclimate.models.user_estimator.storage import loaded

    content = _read(folder, saved["file"], ESTIMATOR_FILE)
    remedy = "Install the versions of its libraries that the run's summary.json lists."
    fitted = loaded(content, str(folder / saved["file"]), remedy)
    return WithOwnScores(encoder, OwnEstimator(fitted, Usage.model_validate(saved["usage"])))


def save_model(model: Model, folder: Path) -> None:
    values, encoder = all_values(model.head, HEAD), model.encoder
    texts = {name: values.pop(name) for name in list(values) if isinstance(values[name], str)}
    files = {name: _written(folder, text.encode(), TREES_FILE) for name, text in texts.items()}
    described = _Description(
        **model.task.saved(),
        inputs=model.layout.model_dump(mode="json"),
        architecture=encoder.architecture,
        head=description(model.head),
        texts=files,
        encoder_is_pretrained=encoder.is_pretrained,
        runtime=encoder.runtime,
        estimator=_saved_estimator(encoder, folder),
    )
    values |= {CLASS_VECTORS + name: vector for name, vector in encoder.class_vectors.items()}
    save_arrays(folder / "weights.safetensors", encoder.weights() | values, {})
    described.save(folder)


def _network_encoder(
    folder: Path, saved: _Description, layout: InputFormat, arrays: dict[str, np.ndarray]
) -> Encoder:
    import torch

    from acclimate.models.networks import hardware
    from acclimate.models.networks.embedder import NetworkEncoder
    from acclimate.models.networks.hardware import seeded
    from acclimate.models.networks.network import Network

    modality = modality_of(layout.kind)
    with seeded():  # Building draws random weights, which must not disturb the caller's generator.
        try:
            encoder = modality.build_encoder(saved.architecture, layout)
        except (TypeError, RuntimeError) as error:
            raise AcclimateError(f"Cannot build the model in {folder}: {error}") from error
        network = Network(layout, saved.architecture, encoder, saved.classes)
    own = [name for name in arrays if not name.startswith((HEAD, CLASS_VECTORS))]
    weights = {name: torch.from_numpy(arrays[name]) for name in own}
    network.load_state_dict(weights | network.head.state_dict(prefix=HEAD))
    network.encoder_is_pretrained, network.runtime = saved.encoder_is_pretrained, saved.runtime
    network.item_cost = partial(modality.cost, saved.architecture, layout)
    hardware.place(network, hardware.pick_device())
    return NetworkEncoder(network)


def _described(folder: Path) -> tuple[_Description, InputFormat]:
    try:
        content = migrate.model_description(read_json(folder / "model.json", MODEL_FORMAT))
        saved = _Description.model_validate(content)
        return saved, modality_of(saved.inputs["kind"]).Format.model_validate(saved.inputs)
    except (ValidationError, KeyError, TypeError) as error:
        raise AcclimateError(f"{folder / 'model.json'} is damaged.") from error


def load_layout(folder: Path) -> InputFormat:
    return _described(folder)[1]


def load_task(folder: Path) -> Task:
    return _described(folder)[0].task


def save_task(task: Task, folder: Path) -> None:
    """In place of that of the model in `folder`."""
    _described(folder)[0].model_copy(update=task.saved()).save(folder)


def load_model(folder: Path) -> Model:
    saved, layout = _described(folder)
    arrays, _ = load_arrays(folder / "weights.safetensors")
    texts = {name: _read_trees(folder, file) for name, file in saved.texts.items()}
    try:
        is_plain = saved.architecture == NO_NETWORK
        encoder = Identity(layout) if is_plain else _network_encoder(folder, saved, layout, arrays)
        encoder.class_vectors = section(arrays, CLASS_VECTORS)
        if saved.estimator:
            encoder = _with_estimator(encoder, saved.estimator, folder)
        head = rebuilt(saved.head, arrays | texts, HEAD)
        model = Model(encoder, head, saved.task)
        if model.on_features(np.zeros((1, encoder.width))).shape != (1, model.task.outputs):
            raise ValueError("the head has another number of outputs")
    except AcclimateError:
        raise
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        raise AcclimateError(f"The weights in {folder} do not fit its model.json.") from error
    return model
