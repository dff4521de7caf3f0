"""Tasks and a labelling config for Label Studio, and the labels in its exports."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from acclimate.console import warning_only_if
from acclimate.data.items import Items
from acclimate.data.label_files import TARGET_COLUMN, LabelFile, read_label_file, target_mark
from acclimate.data.tables import listing, read_table
from acclimate.errors import AcclimateError
from acclimate.files import write_text
from acclimate.report.html import cards
from acclimate.store.labels import Labels

TAGS = {"image": "Image", "audio": "Audio", "text": "Text", "table": "Table"}
"""The tag that shows a part of a task's data, by the start of that part's key."""
ITEM = "item"
"""Repeats the id, because a flat export may put the task's own number under "id"."""
QUESTION = "label"
"""Its name in the labelling config. The user may add other questions beside it."""
WORD_JOINER = "\u2060"
"""It is invisible. Without it after a $, Label Studio reads the word that follows as a variable."""
_JSON_ANSWER = re.compile(r'\[?\{\s*"(number|choices)":')


def _shown(card: dict[str, Any]) -> dict[str, Any]:
    """Return an item's parts. Pictures and clips are embedded, so Label Studio needs no files."""
    lanes = {f"image_{n}": picture for n, (_, picture) in enumerate(card.get("lanes", ()), 1)}
    table = dict([*card.get("prose", ()), *card.get("cells", ())])
    parts = {"image": card.get("picture"), **lanes, "audio": card.get("audio")}
    parts |= {"text": card.get("text"), "table": table}
    return {key: part for key, part in parts.items() if part}


def _config(keys: Sequence[str], classes: Sequence[str]) -> str:
    view = ElementTree.Element("View")
    for key in keys:
        part = ElementTree.SubElement(view, TAGS[key.partition("_")[0]], name=key, value=f"${key}")
        if key == "audio":  # The decoder that draws a waveform cannot load an embedded clip.
            part.set("decoder", "none")
    tag, rule = ("Choices", {"choice": "single"}) if classes else ("Number", {"step": "any"})
    choices = ElementTree.SubElement(view, tag, {"name": QUESTION, "toName": keys[0]} | rule)
    for name in classes:
        choice = ElementTree.SubElement(choices, "Choice", value=name)
        if "$" in name:  # The value is what is shown, and the alias is what is exported.
            choice.attrib |= {"value": name.replace("$", f"${WORD_JOINER}"), "alias": name}
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"


def write_tasks(stem: Path, items: Items, labels: Labels, classes: list[str]) -> dict[str, str]:
    """Write the config and the tasks, and return their paths.

    Items that have a label get no task, so that a larger sample adds to an existing project.
    """
    shown = list(map(_shown, cards(items, range(len(items)))))
    blank = dict.fromkeys((key for parts in shown for key in parts), "") or {"text": ""}
    tasks = [
        {"data": {"id": item, ITEM: item, TARGET_COLUMN: target_mark(labels.data)} | blank | parts}
        for item, parts in zip(map(str, items.ids), shown, strict=True)
        if item not in labels.given
    ]
    paths = {"tasks": f"{stem}-tasks.json", "config": f"{stem}-config.xml"}
    write_text(Path(paths["tasks"]), json.dumps(tasks, indent=1) + "\n")
    write_text(Path(paths["config"]), _config(list(blank), classes))
    return paths


def _answers(value: Any) -> list[object]:
    """Return the choices or the number in a result's value, or in a cell of a flat export."""
    if isinstance(value, str) and _JSON_ANSWER.match(value):
        value = json.loads(value)
    if isinstance(value, list):
        return [answer for one in value for answer in _answers(one)]
    if isinstance(value, dict):
        return [value["number"]] if "number" in value else list(value.get("choices", ()))
    return [value]


def _results(task: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each annotator's questions and values, or only those that are marked as the truth."""
    done = [one for one in task.get("annotations") or () if not one.get("was_cancelled")]
    for annotation in [one for one in done if one.get("ground_truth")] or done:
        for result in annotation.get("result") or ():
            if "value" in result:  # A relation between two regions has none.
                yield result.get("from_name", QUESTION), result["value"]


def _flattened(tasks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give the tasks of a JSON export the form of a flat export's rows."""
    questions = {question for task in tasks for question, _ in _results(task)}
    if len(questions) > 1 and QUESTION not in questions:
        raise AcclimateError(
            f"The export of Label Studio answers the questions {listing(sorted(questions))}. Name "
            f"the one that gives the label {QUESTION!r} in the labelling config."
        )
    wanted = questions.pop() if len(questions) == 1 else QUESTION
    return [
        task["data"]
        | {QUESTION: [value for question, value in _results(task) if question == wanted]}
        for task in tasks
    ]


def read_export(given: Path | pd.DataFrame, id_column: str | None) -> LabelFile | None:
    """Read a JSON, JSON-MIN, CSV or TSV export as a label file. Returns None for other tables.

    All but the first are flat: they have a row for each annotation and a column for each question.
    """
    if isinstance(given, Path) and not given.is_file():
        return None
    with warning_only_if(lambda _: False):  # Any other table is read again, with its warnings.
        table = read_table(given) if isinstance(given, Path) else given
    columns = set(table.columns)
    is_full = QUESTION not in columns and isinstance(next(iter(table.get("data", ())), 0), dict)
    if not (is_full or {"annotator", "annotation_id"} <= columns):
        return None
    name = str(given) if isinstance(given, Path) else "The DataFrame"
    rows: list[Any] = table.astype(object).where(table.notna(), None).to_dict("records")
    try:
        rows = _flattened(rows) if is_full else rows
        keys = (key for key in (ITEM, id_column, "id") if is_full or key != "id")
        key = next((key for key in keys if key and key in rows[0]), ITEM)
        labels = [
            (row[key], label, row.get(TARGET_COLUMN))
            for row in rows
            for label in _answers(row[QUESTION]) or [None]
        ]
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise AcclimateError(
            f"{name} looks like an export of Label Studio, but it lacks the {ITEM!r} of each task "
            f"or the answers to the question {QUESTION!r}. Label the tasks that acclimate audit "
            "--format label-studio writes."
        ) from error
    frame = pd.DataFrame(labels, columns=["id", "label", TARGET_COLUMN], dtype=object)
    return read_label_file(frame, name=name)
