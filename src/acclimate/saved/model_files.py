"""A model on disk: model.json and weights.safetensors in one folder."""

from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acclimate.deep.network import Network
from acclimate.deep.seeding import seeded
from acclimate.errors import AcclimateError
from acclimate.heads.registry import SphereHead, build_head, describe_head
from acclimate.modalities.registry import modality_of
from acclimate.models.architecture import Architecture
from acclimate.runs.files import read_json, write_json
from acclimate.runs.tensor_files import load_tensors, save_tensors
from acclimate.runtime.acceleration import EAGER, Runtime
from acclimate.runtime.settings import Settings
from acclimate.tasks.classification.decision import LIKELIEST, Decision


class _Description(Settings):
    format_version: int = 1
    classes: tuple[str, ...]
    inputs: dict[str, Any]
    architecture: Architecture
    sphere_head: dict[str, int] | None = None
    head: dict[str, Any] | None = None
    """With neither, the head is one linear layer."""
    encoder_is_pretrained: bool
    decision: Decision = LIKELIEST
    runtime: Runtime = EAGER


def save_model(model: Network, folder: Path) -> None:
    description = _Description(
        classes=model.classes,
        inputs=model.layout.model_dump(mode="json"),
        architecture=model.architecture,
        head=describe_head(model.head),
        encoder_is_pretrained=model.encoder_is_pretrained,
        decision=model.decision,
        runtime=model.runtime,
    )
    save_tensors(folder / "weights.safetensors", model.state_dict(), {})
    write_json(folder / "model.json", description.model_dump(mode="json"))


def load_model(folder: Path) -> Network:
    try:
        saved = _Description.model_validate(read_json(folder / "model.json"))
        modality = modality_of(saved.inputs["kind"])
        layout = modality.Format.model_validate(saved.inputs)
    except (ValidationError, KeyError, TypeError) as error:
        raise AcclimateError(f"{folder / 'model.json'} is damaged.") from error
    weights, _ = load_tensors(folder / "weights.safetensors", "Restore it from a copy of the run.")
    with seeded():  # Building draws random weights, which must not disturb the caller's generator.
        try:
            encoder = modality.build_encoder(saved.architecture, layout)
        except (TypeError, RuntimeError) as error:
            raise AcclimateError(f"Cannot build the model in {folder}: {error}") from error
        model = Network(layout, saved.architecture, encoder, saved.classes)
    model.encoder_is_pretrained, model.decision = saved.encoder_is_pretrained, saved.decision
    model.runtime = saved.runtime
    model.item_cost = partial(modality.cost, saved.architecture, layout)
    try:
        if saved.sphere_head:
            model.head = SphereHead(**saved.sphere_head)
        elif saved.head:
            model.head = build_head(saved.head)
        model.load_state_dict(weights)
    except (RuntimeError, KeyError, TypeError) as error:
        raise AcclimateError(f"The weights in {folder} do not fit its model.json.") from error
    return model.eval()
