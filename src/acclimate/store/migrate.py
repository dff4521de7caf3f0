"""Bringing what an earlier release stored up to date.

No other module knows that older runs exist. Each function here takes one stored thing as it was
read, and returns it as today's release would have written it. The files are never changed.
"""

import hashlib
import importlib
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.files import load_arrays, read_json
from acclimate.modalities.base import Modality
from acclimate.models.heads import TreeNodes, all_values
from acclimate.models.trees import Node, Tree, as_arrays, branch

Json = dict[str, Any]


# The files of a run.


def summary(saved: Json) -> Json:
    """Update summary.json. Most later fields need nothing here, since `Summary` has defaults."""
    if saved.get("before_audit"):
        saved["before_audit"] = {"chance_helped": None} | saved["before_audit"]
    return {"unknown_share": None, "chance_helped": None} | saved


def record(saved: Json, folder: Path) -> Json:
    """Update run.json.

    Runs without `names_classes` gave names to Hugging Face's numbered classes only beside files.
    The others were trained on the numbers, so their inputs must go on being read in that way.
    """
    model = folder / "models/baseline/model.json"
    if not saved.get("kind") and model.exists():
        saved["kind"] = read_json(model, newest=2)["inputs"]["kind"]
    saved["settings"].setdefault("reading", None)
    return {"names_classes": saved.get("kind") in ("images", "sound")} | saved


def fingerprints(saved: dict[str, str], current: dict[str, str]) -> dict[str, str]:
    """Update a run's fingerprints. The first runs have none of names, so any names match them."""
    return {key: value for key, value in current.items() if key.startswith("naming")} | saved


def model_description(saved: Json) -> Json:
    """Update model.json. The first models do not describe their head, which was one of two."""
    is_kernel = saved.pop("sphere_head", None)
    return saved | {"head": saved.get("head") or {"kind": "sphere" if is_kernel else "plain"}}


def head(described: Json, values: Json, prefix: str) -> None:
    """Update a head's description and arrays in place. The first models held trees as matrices."""
    for number, part in enumerate(described.get("parts", ())):
        head(part, values, f"{prefix}parts.{number}.")
    if described["kind"] != "trees":
        return
    names = "feature", "indicators", "routes", "threshold", "paths", "values"
    feature, indicators, routes, threshold, paths, scores = (values[prefix + n] for n in names)
    outputs = np.abs(scores).sum(1).argmax(1)  # Each tree scores one output.

    def subtree(tree: int, leaves: np.ndarray) -> Tree:
        """`paths` has +1 where the way to a leaf goes left at a split, and -1 for right."""
        if len(leaves) <= 1:
            return [Node(value=scores[tree, leaves[0] if len(leaves) else 0, outputs[tree]])]
        ways = paths[tree, leaves]
        split = np.flatnonzero((ways != 0).all(0) & (ways != ways[0]).any(0))[0]
        goes_right = bool((routes[tree, split] > 0).any())
        # Features were counted from 1, and 0 stood for a split on flags alone.
        test = Node(feature[tree, split] - 1, threshold[tree, split, 0], goes_right)
        passes = (ways[:, split] < 0) == goes_right
        sides = subtree(tree, leaves[passes]), subtree(tree, leaves[~passes])
        flags = indicators[routes[tree, split] != 0] - 1
        return branch(list(flags), *sides, *([test] if test.feature >= 0 else []))

    trees = [subtree(tree, np.flatnonzero(paths[tree].any(1))) for tree in range(len(paths))]
    described["kind"] = TreeNodes.kind
    values |= all_values(TreeNodes(np.eye(scores.shape[2])[outputs], *as_arrays(trees)), prefix)


def history_entry(saved: Json) -> Json:
    """Update one batch of monitoring.json."""
    added: Json = {"path": None, "sheet": None, "harm": "unknown", "labelled": 0, "data_faults": []}
    return added | saved


def browser_name(folder: Path, data: Json, stem: str | None) -> str:
    """Return the name under which an earlier release's page kept its labels in the browser.

    `data` has the run's fingerprints, and `stem` is that of a batch's label file.
    """
    identity = [str(folder.resolve()), data, *filter(None, [stem])]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


def label_events(folder: Path, data: str) -> list[Json]:
    """Return the lines of labels.jsonl for a run that lacks that file.

    Earlier releases kept the sample in audit.json and the labels in labels.json. Their teach.csv
    was no random sample, so its labels count as chosen. `data` is the target's fingerprint.
    """
    events: list[Json] = []
    drawn: list[str] = []
    if (folder / "audit.json").exists():
        saved = read_json(folder / "audit.json")
        ids = read_predictions(folder / "predictions.csv")["id"]
        drawn, picked = (ids[saved.get(key, [])].tolist() for key in ("positions", "teaching"))
        events.append({"event": "drawn", "sheet": "audit", "ids": drawn, "sampling": "random"})
        events.append({"event": "drawn", "sheet": "teach", "ids": picked, "sampling": "chosen"})
    if (folder / "labels.json").exists():
        saved, sample = read_json(folder / "labels.json"), set(drawn)
        random = {item: label for item, label in saved["labels"].items() if item in sample}
        chosen = {item: label for item, label in saved["labels"].items() if item not in sample}
        labelled = {"event": "labelled", "sheet": "labels.json"}
        events.append(labelled | {"labels": random, "sampling": "random"})
        events.append(labelled | {"labels": chosen, "sampling": "chosen"})
        events.append({"event": "trained", "ids": saved["taught"], "in_source": False})
        events.append({"event": "trained", "ids": saved.get("absorbed"), "in_source": True})
    return [{"data": data} | event for event in events if event.get("ids") or event.get("labels")]


def features(folder: Path) -> tuple[dict[str, np.ndarray], Json]:
    """Return the arrays and notes of features.safetensors for a run that lacks that file.

    They come from the sample that the run's verdict was drawn from. That is enough to compare a
    batch with. It is not enough for `update`, since its rows are not those of predictions.csv.
    """
    if not (folder / "evidence.safetensors").exists():
        raise AcclimateError(
            f"{folder} was saved by an earlier acclimate, and lacks the features that monitoring "
            "needs. Run acclimate adapt again, or acclimate update with --source and --target."
        )
    evidence, _ = load_arrays(folder / "evidence.safetensors")
    models = read_json(folder / "summary.json")["models"].values()
    arrays = {key: evidence[key] for key in ("held_out", "held_out_labels")}
    for side in ("source", "target"):
        arrays |= {f"{side}.{name}": evidence[f"{name}.{side}"] for name in models}
        arrays[f"{side}.rows"] = np.zeros((0, 1))
    labels, count = evidence["source_labels"], len(evidence["baseline.target"])
    arrays |= {"labels": labels, "origins": np.zeros_like(labels), "positions": np.arange(count)}
    return arrays, {"owners": {name: name for name in models}}


# Pickles. Today's hold only stored formats, but the first ones hold the objects themselves, and so
# name classes that are gone. Unpickling gets an inert stand-in for each of those. The predictor or
# estimator is then rebuilt from the stand-ins' attributes, so its run's folder is not needed.

_PICKLED_MODULES = """
    data.reading_options deep.network deep.network_encoder deep.transformer_weights heads.blend
    heads.gated heads.gaussian_process heads.kernel heads.linear heads.log_scale heads.mixture
    heads.open_set heads.own_scores heads.residual heads.trees learners.own.columns
    learners.own.encoder learners.own.estimator modalities.images.formats modalities.images.modality
    modalities.images.small_cnn modalities.images.transformer modalities.series.features
    modalities.series.formats modalities.series.modality modalities.signals.kernels
    modalities.signals.network modalities.signals.spectra modalities.sound.built_in
    modalities.sound.formats modalities.sound.mel modalities.sound.modality modalities.sound.whisper
    modalities.tables.layout modalities.tables.modality modalities.text.encoder
    modalities.text.layout modalities.text.modality modalities.text.sentences modalities.text.tfidf
    models.architecture models.encoder models.formats models.model predicting.operating_point
    predicting.predictor runs.run runs.summary runtime.acceleration tasks.classification.decision
    tasks.classification.task tasks.regression.task tasks.regression.transform
"""
_PICKLED_HEADS = {
    "Linear": "plain",
    "BoundedLinear": "linear",
    "Trees": "lightgbm",
    "TreeArrays": "trees",
    "KernelHead": "sphere",
    "LogScale": "log scale",
    "GaussianProcessHead": "taught",
    "OpenSet": "open-set",
    "ResidualHead": "residual",
    "OwnScores": "own scores",
}
"""The kind of each class of head, where that is not its name in lower case."""


class _StandIn:
    """An object of a class that is gone. It only holds the attributes that were pickled."""

    def __setstate__(self, state: Json) -> None:
        vars(self).update(state.get("__dict__", state))  # pydantic nests them.

    def cost(self) -> None:
        """Stand in for a modality's method, which a pickled network refers to."""


@cache
def _stand_in(name: str) -> type:
    """Return a class for any name. This is the `__getattr__` of the modules that pickles name."""
    if name.startswith("__"):
        raise AttributeError(name)
    if name in ("Run", "Reading", "NetworkEncoder"):  # The first of a pickle, and of its network.
        _supply_stand_ins(_PICKLED_MODULES.split(), has_network=name == "NetworkEncoder")
    return type(name, (_StandIn,), {})


def _supply_stand_ins(modules: list[str], has_network: bool = False) -> None:
    """Let these modules be imported, and have any class. Those of networks may import torch."""
    if has_network and not hasattr(Modality, "cost"):
        setattr(Modality, "cost", _StandIn.cost)  # noqa: B010  Some modalities are still there.
    for module in modules:
        name = f"acclimate.{module}"
        if not (Path(__file__).parents[1] / f"{module.replace('.', '/')}.py").exists():
            sys.modules.setdefault(name, ModuleType(name))
        elif has_network:
            with suppress(ImportError):  # It is for another kind of data, whose extra is missing.
                importlib.import_module(name)
        if name in sys.modules:
            vars(sys.modules[name])["__getattr__"] = _stand_in


def accept_pickles() -> None:
    """Supply the modules that the first pickles name first. The others follow when one does."""
    _supply_stand_ins(["runs.run", "data.reading_options"])
    if estimators := sys.modules.get("acclimate.estimator"):
        for module in ("classifier", "regressor"):
            sys.modules[f"acclimate.estimator.{module}"] = estimators


def _plain(value: Any) -> Any:
    """Return a pickled value with a dict in the place of each of acclimate's objects."""
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    if type(value).__module__.startswith("acclimate."):
        value = vars(value)
    return {key: _plain(part) for key, part in value.items()} if isinstance(value, dict) else value


def _head_description(head: Any, prefix: str, values: Json) -> Json:
    """Return a pickled head's description, and add its arrays and texts to `values`."""
    named = {name: value for name, value in vars(head).items() if name != "parts"}
    values |= {prefix + name: value for name, value in named.items() if value is not None}
    parts = enumerate(head.parts)
    described = [_head_description(one, f"{prefix}parts.{n}.", values) for n, one in parts]
    name = type(head).__name__
    return {"kind": _PICKLED_HEADS.get(name, name.lower()), "parts": described}


def _weights(module: Any, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield what `state_dict` would, for a torch module some of whose parts are stand-ins."""
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor.numpy(force=True)
    for name, part in module._modules.items():
        if part is not None and prefix + name != "head":
            yield from _weights(part, f"{prefix}{name}.")


def _model_parts(model: Any) -> Json:
    """Return what `model_files.model_parts` would for a pickled model."""
    encoder, estimator = model.encoder, model.encoder.own
    network = getattr(getattr(encoder, "_inner", encoder), "network", None)
    values = {} if network is None else dict(_weights(network))
    values |= {f"class_vectors.{name}": vector for name, vector in encoder.class_vectors.items()}
    task = _plain(model.task)
    description = {
        "format_version": 2,
        **(task if "classes" in task else {"classes": (), "regression": task}),
        "inputs": _plain(encoder.layout),
        "architecture": _plain(encoder.architecture),
        "head": _head_description(model.head, "head.", values),
        "encoder_is_pretrained": encoder.is_pretrained,
        "runtime": _plain(encoder.runtime),
        "estimator": estimator and {"usage": _plain(estimator.usage)},
    }
    fitted = estimator and estimator.fitted
    return {"description": description, "values": values, "estimator": fitted}


def predictor_state(state: Json) -> Json:
    """Update the state of a pickled `Predictor`."""
    if "_predictor" not in state:
        return state
    return {
        "run": str(state["_run"].folder),
        "archive": state["_scratch"],
        "which": state["_which"],
        "written": None,
        "summary": _plain(state["_summary"]),
        "model": _model_parts(state["_predictor"].model),
        "reading": _plain(state["_predictor"].reading),
        "points": [(_plain(rule), _plain(at.point)) for rule, (_, at) in state["_points"].items()],
    }


def estimator_state(state: Json) -> Json:
    """Update the state of a pickled `AdaptiveClassifier` or `AdaptiveRegressor`."""
    if "_own" not in state:
        return state
    kept = {name: value for name, value in state.items() if name != "_own"}
    return kept | {"_model": _model_parts(state["_model"]), "_reading": _plain(state["_reading"])}
