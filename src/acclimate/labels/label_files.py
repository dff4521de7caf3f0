"""Handing out label files, with a labelling page or Label Studio's tasks, and taking them back.

It works in the same way for a run's target and for a monitored batch. Labels stay text.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from acclimate.console import command, warn, warning_only_if
from acclimate.data.items import Items
from acclimate.data.label_files import (
    OTHER,
    TARGET_COLUMN,
    LabelFile,
    matched,
    read_label_file,
    target_mark,
)
from acclimate.data.options import Reading
from acclimate.data.tables import listing, read_predictions, read_table, write_csv
from acclimate.errors import AcclimateError
from acclimate.files import write_text
from acclimate.report.html import cards, write_page
from acclimate.store.labels import Labels
from acclimate.store.model_files import load_layout, load_task
from acclimate.store.run import Run
from acclimate.store.target import with_ids

Given: TypeAlias = Path | pd.DataFrame
"""A filled-in label file or an export of Label Studio, as the user gives it."""
MOST_STRAYS = 0.1
"""The share of an audit's label file that may be items which were not drawn."""


def is_named_as_drawn(given: Given) -> bool:
    """Return whether it is named as `audit` names a label file, or as the page names its copy."""
    pattern = r"(audit|teach)(-\d+-labels-[0-9a-f]{8})?"
    return isinstance(given, Path) and bool(re.fullmatch(pattern, given.stem))


def _are_first_rows(ids: Collection[str]) -> bool:
    return set(ids) == set(map(str, range(len(ids))))


@dataclass(frozen=True)
class LabelFiles:
    """The label files of one input. Changes to `labels` last once their record is saved."""

    run: Run
    labels: Labels
    ids: np.ndarray
    """Of all the input's items, as text."""
    stems: Mapping[str, str]
    """Where each file lies in the run's folder, without its suffix, by its name in `labels`."""
    scoring: str
    """The command that takes a file back, up to the file's name."""

    @classmethod
    def of_target(cls, run: Run, labels: Labels) -> "LabelFiles":
        ids = read_predictions(run / "predictions.csv")["id"].to_numpy(object)
        scoring = command("audit", run.folder.resolve(), "--labels")
        return cls(run, labels, ids, {"audit": "audit", "teach": "teach"}, scoring)

    def path(self, name: str, suffix: str = ".csv") -> Path:
        return self.run / (self.stems[name] + suffix)

    @property
    def choices(self) -> list[str]:
        """What a labeller may pick from. It is empty if a number is typed instead."""
        classes = self.run.summary().classes
        known = [label for label in self.labels.classes(classes) if label != OTHER]
        return [*known, OTHER] if classes else []

    def write(self, name: str) -> None:
        """Write a label file with the items drawn for it, and the labels that they have so far."""
        ids = self.labels.samples[name]
        filled = [self.labels.given.get(item, "") for item in ids]
        write_csv(self.path(name), pd.DataFrame({"id": ids, "label": filled}))

    def write_page(self, name: str, read: Callable[[], Items], advice: str = "") -> Items | None:
        """Write a label file's page, and return the items that it shows.

        `read` gives all the input's items. If that fails, there is a warning instead of a page.
        """
        try:
            items = replace(with_ids(read(), np.array(self.labels.samples[name])), labels=None)
            items = items.without_unread(load_layout(self.run / "models/baseline").columns_read)
            self.render_page(name, items, self.choices, advice)
        except AcclimateError as error:
            page, outcome = self.path(name, ".html"), "No labelling page was written"
            if page.exists():
                outcome = f"{page.name} is left as it was"
            warn(f"{outcome}; fill in {self.path(name).name} directly. {error}")
            return None
        return items

    def render_page(self, name: str, items: Items, choices: list[str], advice: str = "") -> None:
        """Write the page on which a person labels `items`. It shows no predictions."""
        folder, labels = self.run.folder.resolve(), self.labels
        # This names the run in a browser's storage. Another run may ask other things of the items.
        identity = [str(folder), self.run.record()["data"]]
        identity += [self.stems[name]] if labels.batch else []
        shown = [{"id": item, "label": labels.given.get(item)} for item in map(str, items.ids)]
        sample = {
            "run": hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16],
            "target": target_mark(labels.data),
            "sheet": self.path(name).stem,
            "items": shown,
            "classes": choices,
        }
        write_page(
            self.path(name, ".html"),
            "audit.html",
            sample=sample,
            cards=cards(items, range(len(items))),
            name=folder.name,
            subject="a sample of the batch" if labels.batch else "the audit sample",
            advice=advice,
            command=self.scoring,
        )

    def write_tasks(self, name: str, items: Items) -> dict[str, str]:
        """Write Label Studio's config and tasks, and return their paths.

        Items that have a label get no task, so that a larger sample adds to an existing project.
        """
        shown = list(map(_shown, cards(items, range(len(items)))))
        blank = dict.fromkeys((key for parts in shown for key in parts), "") or {"text": ""}
        mark = target_mark(self.labels.data)
        tasks = [
            {"data": {"id": item, ITEM: item, TARGET_COLUMN: mark} | blank | parts}
            for item, parts in zip(map(str, items.ids), shown, strict=True)
            if item not in self.labels.given
        ]
        paths = {"tasks": self.path(name, "-tasks.json"), "config": self.path(name, "-config.xml")}
        write_text(paths["tasks"], json.dumps(tasks, indent=1) + "\n")
        write_text(paths["config"], _config(list(blank), self.choices))
        return {key: str(path) for key, path in paths.items()}

    def take_back(self, given: Given | None = None, to_learn: bool = False) -> LabelFile | None:
        """Store what was typed into the files that were handed out, and then the labels `given`.

        A later label corrects an earlier one, and a blank leaves it. Labels that are `to_learn`
        from may be for any items, and may bring new classes. Returns `given` as it was read.
        """
        file = None if given is None else self._checked(given, to_learn)
        if self.labels.drawn or not self.labels.batch:  # Else another batch left the file there.
            for path in filter(Path.exists, map(self.path, self.stems)):
                self._store(self._checked(path, to_learn), to_learn)
        if file:
            file.check_filled()
            self._store(file, to_learn)
        return file

    def read(self, given: Given) -> LabelFile:
        """Read a label file or an export of Label Studio, with each id spelt as in `ids`."""
        reading = Reading.of_run(self.run.record())
        exported = _read_export(given, reading.id_column)
        file = exported or read_label_file(given, reading.id_column)
        return matched(file.renamed(reading), self.ids.tolist())

    def _checked(self, given: Given, to_learn: bool) -> LabelFile:
        file, batch = self.read(given), self.labels.batch
        owner = f"the batch {batch!r}" if batch else "the run's target"
        any_items = bool(batch) or (to_learn and not is_named_as_drawn(given))
        if sign := self._sign_of_other_data(file, any_items):
            raise AcclimateError(
                f"{file.name} belongs to another run or batch: {sign}. Give a label file that was "
                f"drawn from {owner if batch else self.run.folder}."
            )
        source = "its label file" if batch else self.run / "predictions.csv"
        file.check_ids(self.ids, owner, f" Use the ids of {source}.")
        return file

    def _sign_of_other_data(self, file: LabelFile, any_items: bool) -> str | None:
        """Say what shows that the file was drawn from other data, if anything does.

        Row numbers fit any table, so such a file would pass with the labels of other rows.
        """
        labels, listed = self.labels, set(file.rows["id"]) - {""}
        samples, everything = list(map(set, labels.samples.values())), set(self.ids)
        is_anothers = listed not in [everything, *samples] and self._was_drawn_elsewhere(file)
        if is_anothers or file.targets - {target_mark(labels.data)}:
            return "it was drawn from other data"
        strays = listed - labels.drawn - labels.picked
        extends_a_sample = any(sample <= listed for sample in samples)
        if any_items or not samples or extends_a_sample or len(strays) <= MOST_STRAYS * len(listed):
            return None
        unknown = sorted(strays - everything)
        lacking = f", and its target lacks {listing(unknown, 3)}" if unknown else ""
        return f"{len(strays)} of its {len(listed)} items were not drawn for this one{lacking}"

    def _was_drawn_elsewhere(self, file: LabelFile) -> bool:
        """Return whether the file lists just the sample of another input, and means its items.

        An id that names an item of the target means that item, wherever it was drawn. The sample of
        a small batch is all of its rows, and a user may well label as many of the target's first
        rows. Only the random order tells those two files apart.
        """
        listed = [item for item in file.rows["id"] if item]
        samples = [ids for ids in self.labels.drawn_elsewhere() if set(ids) == set(listed)]
        if self.labels.batch or not samples:
            return bool(samples)
        return _are_first_rows(self.ids) and (listed in samples or not _are_first_rows(listed))

    def _store(self, file: LabelFile, may_add: bool) -> None:
        stored, known = self.labels.given, self.labels.classes(self.run.summary().classes)
        task = load_task(self.run.model_folder("delivered")).extended(np.array(known, object))
        found = task.labels_in_file(file, may_add)
        if changed := [item for item, label in found.items() if stored.get(item, label) != label]:
            warn(f"{file.name} changes the labels that were stored for {listing(changed, 3)}.")
        self.labels.label(found, Path(file.name).name)


# Label Studio: its tasks and labelling config, and the labels in its exports.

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


def _read_export(given: Path | pd.DataFrame, id_column: str | None) -> LabelFile | None:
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
