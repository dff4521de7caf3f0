"""Tasks and a labelling config for Label Studio, and the labels in its JSON exports."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from acclimate.data.items import Items
from acclimate.data.sheets import TARGET_COLUMN, target_mark
from acclimate.errors import AcclimateError
from acclimate.report.cards import cards
from acclimate.runs.files import write_text

TAGS = {"image": "Image", "audio": "Audio", "text": "Text", "table": "Table"}
"""By the start of a key of a task's data."""
ITEM = "item"
"""Repeats the id, because the flat export puts the task's own number under "id"."""


def _shown(card: dict[str, Any]) -> dict[str, Any]:
    """Pictures and clips are embedded, so Label Studio needs no access to the files."""
    lanes = {f"image_{n}": picture for n, (_, picture) in enumerate(card.get("lanes", ()), 1)}
    table = dict([*card.get("prose", ()), *card.get("cells", ())])
    parts = {"image": card.get("picture"), **lanes, "audio": card.get("audio")}
    parts |= {"text": card.get("text"), "table": table}
    return {key: part for key, part in parts.items() if part}


def _config(keys: Sequence[str], classes: Sequence[str]) -> str:
    view = ElementTree.Element("View")
    for key in keys:
        ElementTree.SubElement(view, TAGS[key.partition("_")[0]], name=key, value=f"${key}")
    tag, rule = ("Choices", {"choice": "single"}) if classes else ("Number", {"step": "any"})
    choices = ElementTree.SubElement(view, tag, {"name": "label", "toName": keys[0]} | rule)
    for name in classes:
        ElementTree.SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"


def write_tasks(
    stem: Path, items: Items, data: str, classes: Sequence[str], done: set[str]
) -> dict[str, str]:
    """For the items whose ids are not `done`, so that a larger sample adds to a project."""
    shown = list(map(_shown, cards(items, range(len(items)))))
    blank = dict.fromkeys((key for parts in shown for key in parts), "") or {"text": ""}
    tasks = [
        {"data": {"id": item, ITEM: item, TARGET_COLUMN: target_mark(data)} | blank | parts}
        for item, parts in zip(map(str, items.ids), shown, strict=True)
        if item not in done
    ]
    paths = {"tasks": f"{stem}-tasks.json", "config": f"{stem}-config.xml"}
    write_text(Path(paths["tasks"]), json.dumps(tasks, indent=1) + "\n")
    write_text(Path(paths["config"]), _config(list(blank), classes))
    return paths


def _chosen(task: dict[str, Any]) -> Iterator[object]:
    """Every annotator's choice, unless one is marked as the truth. Predictions are no labels."""
    done = [one for one in task.get("annotations") or () if not one.get("was_cancelled")]
    for annotation in [one for one in done if one.get("ground_truth")] or done:
        for result in annotation.get("result") or ():
            value = result["value"]
            yield from [value["number"]] if "number" in value else value.get("choices", ())


def _rows(task: dict[str, Any]) -> list[tuple[object, object, object]]:
    if "data" not in task:  # JSON-MIN, which has a row for each annotation.
        label = task.get("label")
        if isinstance(label, list) and label and isinstance(label[0], dict):
            label = label[0]["number"]
        return [(task[ITEM], label, task.get(TARGET_COLUMN))]
    data = task["data"]
    item = data[ITEM] if ITEM in data else data["id"]
    return [(item, label, data.get(TARGET_COLUMN)) for label in list(_chosen(task)) or [None]]


def read_export(path: Path) -> pd.DataFrame | None:
    """As the rows of a sheet. None for any other file, which the readers of tables then explain."""
    try:
        tasks = json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else None
    except (OSError, ValueError, RecursionError):
        return None
    first = tasks[0] if isinstance(tasks, list) and tasks else None
    if not isinstance(first, dict) or not (
        isinstance(first.get("data"), dict) or "annotation_id" in first
    ):
        return None
    try:
        rows = [row for task in tasks or () for row in _rows(task)]
    except (KeyError, TypeError, AttributeError) as error:
        raise AcclimateError(
            f"{path} looks like an export of Label Studio, but not of tasks that acclimate wrote: "
            "each needs its item's 'id' in its data, and a choice as its result."
        ) from error
    return pd.DataFrame(rows, columns=["id", "label", TARGET_COLUMN], dtype=object)
