"""Bringing what an earlier release stored up to date.

No other module knows that older runs exist. Each function here takes one stored thing as it was
read, and returns it as today's release would have written it. The files are never changed.
"""

from pathlib import Path
from typing import Any

import numpy as np

from acclimate.data.tables import read_predictions
from acclimate.errors import AcclimateError
from acclimate.files import load_arrays, read_json

Json = dict[str, Any]


def summary(saved: Json) -> Json:
    """Update summary.json. Most later fields need nothing here, since `Summary` has defaults."""
    return {"unknown_share": None} | saved


def record(saved: Json, folder: Path) -> Json:
    """Update run.json.

    Runs without `names_classes` gave names to Hugging Face's numbered classes only beside files.
    The others learnt the numbers, so their inputs must go on being read in that way.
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


def history_entry(saved: Json) -> Json:
    """Update one batch of monitoring.json."""
    return {
        "path": None,
        "sheet": None,
        "harm": "unknown",
        "labelled": 0,
        "data_faults": [],
    } | saved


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
    batch with. It is not enough to update by, since its rows are not those of predictions.csv.
    """
    if not (folder / "evidence.safetensors").exists():
        raise AcclimateError(
            f"{folder} was saved by an earlier acclimate, without the features that a batch "
            "is compared with. Run acclimate adapt again, or acclimate update with --source and "
            "--target."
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
