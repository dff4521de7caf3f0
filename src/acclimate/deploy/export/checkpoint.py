"""The user's network in the form that it came in, to be loaded without acclimate."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np

from acclimate.data.items import Pool
from acclimate.deploy.endpoint import Endpoint
from acclimate.deploy.export.model_card import as_text, model_card
from acclimate.errors import AcclimateError
from acclimate.files import load_arrays, write_bytes, write_text
from acclimate.models.model import Model
from acclimate.store.outputs import new_folder
from acclimate.store.run import Run, Which

LOADING = {
    "timm": 'model = timm.create_model("local-dir:FOLDER", pretrained=True)',
    "transformers": 'classify = transformers.pipeline(TASK, "FOLDER")',
}


def export_checkpoint(endpoint: Endpoint, run: Run, which: Which, out: Path) -> float:
    """Write the folder, and return the largest difference in probability from the run's model."""
    model = endpoint.model
    if not (run.summary().own_network and (form := model.encoder.architecture.checkpoint)):
        raise AcclimateError(
            "--format torch exports the network that was given to adapt --network, but "
            f"{run.folder} was made without one. Use --format onnx or mlflow."
        )
    if endpoint.point.notes:
        raise AcclimateError("--format torch cannot store a threshold. Use --format onnx.")
    from acclimate.modalities import checkpoints
    from acclimate.models.networks.embedder import NetworkEncoder, as_network
    from acclimate.models.networks.trunk import Trunk

    network, files = copy.deepcopy(as_network(model)), run.network_files()
    trunk = network.encoder
    assert isinstance(trunk, Trunk)
    with new_folder(out) as folder:
        for name, content in files.items():
            write_bytes(folder / name, content)
        weights = trunk.whole_weights(model.head, form.outputs)
        trunk.network.load_state_dict(
            checkpoints.write_weights(weights, network.architecture, folder)
        )
        use = _use(model, checkpoints.CONFIG in files or not form.file)
        write_text(folder / "README.md", model_card(endpoint, run, which, use))
    again = replace(model, encoder=NetworkEncoder(network), head=trunk.linear_head(form.outputs))
    rows = load_arrays(run / "examples.safetensors")[0]["inputs"]
    examples = Pool.of(rows, np.arange(len(rows)))
    return float(np.abs(again.on_pool(examples) - model.on_pool(examples)).max())


def _use(model: Model, has_config: bool) -> str:
    """Return the card's Markdown on how to load the weights, and what they take and give."""
    architecture, weights = model.encoder.architecture, model.encoder.weights()
    form = architecture.checkpoint
    assert form
    text = f"Load {as_text(form.file or '')} into your module, like your original weights."
    if has_config:
        task = "text" if model.layout.kind == "text" else "image"
        code = LOADING[architecture.library].replace("TASK", f'"{task}-classification"')
        text = f"```python\n{code}\n```"
    text += "\n\nThe outputs are logits: one for each class, in the order listed above."
    if framing := getattr(model.layout, "framing", None):
        rounded = (np.round(weights[name].ravel().tolist(), 4) for name in ("mean", "deviation"))
        mean, deviation = (", ".join(map(str, numbers)) for numbers in rounded)
        text += (
            f" Each image must be {framing.describe()}, scaled to values from 0 to 1, and "
            f"normalised with the means {mean} and the standard deviations {deviation}."
        )
    return text
