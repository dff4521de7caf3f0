"""Writing label files, with a labelling page or Label Studio's tasks, and reading them back.

It works in the same way for a run's target and for a monitored batch. Labels stay text.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from acclimate.console import command, warn, warning_only_if
from acclimate.data.items import Items
from acclimate.data.label_files import (
    CANNOT_TELL,
    OTHER,
    TARGET_COLUMN,
    LabelFile,
    matched,
    read_label_file,
    run_identity,
    target_mark,
)
from acclimate.data.options import Reading
from acclimate.data.tables import listing, read_predictions, read_table, write_csv
from acclimate.errors import AcclimateError
from acclimate.files import write_text
from acclimate.labels.scoring import FEWEST_LABELS
from acclimate.report.html import cards, write_page
from acclimate.store import migrate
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


def labelling_cards(items: Items, positions: Sequence[int]) -> list[dict[str, Any]]:
    """Return the items' cards. A table row's card shows its id, to look up its true label by."""
    made = zip(cards(items, positions), items.ids[list(positions)], strict=True)
    return [card | {"note": f"id {item}"} if "cells" in card else card for card, item in made]


@dataclass(frozen=True)
class LabelFiles:
    """The label files of one input. Changes to `labels` are kept once their record is saved."""

    run: Run
    labels: Labels
    ids: np.ndarray
    """Of all the input's items, as text."""
    stems: Mapping[str, str]
    """Where each file lies in the run's folder, without its suffix, by its name in `labels`."""
    scoring: str
    """The command that scores a filled-in file, without the file's name at its end."""

    @classmethod
    def of_target(cls, run: Run, labels: Labels) -> "LabelFiles":
        ids = read_predictions(run / "predictions.csv")["id"].to_numpy(object)
        scoring = command("audit", run.folder.resolve(), "--labels")
        return cls(run, labels, ids, {"audit": "audit", "teach": "teach"}, scoring)

    def path(self, name: str, suffix: str = ".csv") -> Path:
        return self.run / (self.stems[name] + suffix)

    @cached_property
    def mark(self) -> str:
        """What a file carries to show that it was drawn from this input, for this run."""
        return target_mark(self.labels.data, run_identity(self.run / "run.json"))

    @property
    def choices(self) -> list[str]:
        """What a labeller may pick from. It is empty if a number is typed instead."""
        classes = self.run.summary().classes
        known = [label for label in self.labels.classes(classes) if label != OTHER]
        return [*known, OTHER] if classes else []

    def write(self, name: str) -> None:
        """Write a label file with the items drawn for it, and the labels that they have so far."""
        ids = self.labels.samples[name]
        filled = [self.labels.answers.get(item, "") for item in ids]
        write_csv(self.path(name), pd.DataFrame({"id": ids, "label": filled}))

    def to_show(self, items: Items) -> Items:
        """Return the items without their labels, and without columns that the model never reads."""

        def columns_read(names: list[str]) -> list[str]:
            # The layout is slow to load, and a lone column is read in any case.
            return names[1:] and load_layout(self.run / "models/baseline").columns_read(names)

        return replace(items, labels=None).without_unread(columns_read)

    def page_values(self, choices: list[str]) -> dict[str, Any]:
        """Return what the page's script needs to know, whether it is served or lies in a file."""
        known = self.run.summary().source_labels
        span = known and (min(known.values()), max(known.values()))
        return {"classes": choices, "other": OTHER, "cannotTell": CANNOT_TELL, "usualRange": span}

    def write_page(self, name: str, read: Callable[[], Items], advice: str = "") -> Items | None:
        """Write a label file's page, and return the items that it shows.

        `read` gives all the input's items. If that fails, there is a warning instead of a page.
        """
        try:
            items = self.to_show(with_ids(read(), np.array(self.labels.samples[name])))
            self.render_page(name, items, self.choices, advice)
        except AcclimateError as error:
            page, outcome = self.path(name, ".html"), "No labelling page was written"
            if page.exists():
                outcome = f"{page.name} is left as it was"
            warn(f"{outcome}. Fill in {self.path(name).name} instead. {error}")
            return None
        return items

    def render_page(self, name: str, items: Items, choices: list[str], advice: str = "") -> None:
        """Write the page on which a person labels `items`. It shows no predictions."""
        labels, stem = self.labels, self.stems[name] if self.labels.batch else None
        shown = [{"id": item, "label": labels.answers.get(item)} for item in map(str, items.ids)]
        earlier = migrate.browser_name(self.run.folder, self.run.record()["data"], stem)
        sample = {
            "storageNames": [self.mark + (stem or ""), earlier],
            "target": self.mark,
            "sheet": self.path(name).stem,
            "items": shown,
        }
        write_page(
            self.path(name, ".html"),
            "label.html",
            is_served=False,
            settings=self.page_values(choices) | sample,
            cards=labelling_cards(items, range(len(items))),
            name=self.run.folder.resolve().name,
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
        tasks = [
            {"data": {"id": item, ITEM: item, TARGET_COLUMN: self.mark} | blank | parts}
            for item, parts in zip(map(str, items.ids), shown, strict=True)
            if item not in self.labels.answers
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
            # These are written again at every correction, so whatever differs was typed since.
            for path in filter(Path.exists, map(self.path, self.stems)):
                saved = datetime.fromtimestamp(path.stat().st_mtime, UTC)
                typed = self._checked(path, to_learn)
                self._store(typed, to_learn, dict.fromkeys(typed.rows["id"], saved))
        if file:
            if file.answered.empty:
                self.refuse_idle_file(given)
            file.check_filled()
            if not any(self.is_own(name, given) for name in self.labels.samples):
                self._store(file, to_learn, file.times)
        return file

    def refresh(self, ids: Collection[str], but: Given | None = None) -> None:
        """Write those label files again that list any of the `ids`, whose labels have changed.

        Call this before the record is saved. After a crash, an old file would undo a correction.
        """
        for name, listed in self.labels.samples.items():
            is_untouched = set(ids).isdisjoint(listed) or self.is_own(name, but)
            if self.path(name).exists() and not is_untouched:
                self.write(name)

    def is_own(self, name: str, given: Given | None) -> bool:
        """Return whether `given` is the run's own label file of that name."""
        return isinstance(given, Path) and given.resolve() == self.path(name).resolve()

    def refuse_idle_file(self, given: Given | None) -> None:
        """Raise an error if `given` is one of the run's own label files, and has many blanks.

        It is called for a file with nothing new. The user has then most likely given the missing
        labels on the page, and has not saved them.
        """
        labels = self.labels
        for name, listed in labels.samples.items():
            blanks = len(set(listed) - labels.answers.keys())
            if self.is_own(name, given) and blanks >= FEWEST_LABELS:
                raise AcclimateError(
                    f"{given} has no labels that are new, and {blanks:,} of its items have none. "
                    f"If you labelled them on {self.path(name, '.html').name}, the labels are only "
                    "in your browser. Press Save there, and give the saved file to --labels."
                )

    def read(self, given: Given) -> LabelFile:
        """Read a label file or an export of Label Studio, with each id spelt as in `ids`."""
        reading = Reading.of_run(self.run.record())
        exported = _read_export(given, reading.id_column)
        file = exported or read_label_file(given, reading.id_column)
        return matched(file.renamed(reading), self.ids.tolist())

    def _checked(self, given: Given, to_learn: bool) -> LabelFile:
        """Read a label file, and refuse it if it is for other data or has unknown ids."""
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
        """Return the reason to think that the file was drawn from other data, if there is one.

        Row numbers fit any table, so without this check such a file would label the wrong rows.
        """
        labels, listed = self.labels, set(file.rows["id"]) - {""}
        samples, everything = list(map(set, labels.samples.values())), set(self.ids)
        is_anothers = listed not in [everything, *samples] and self._was_drawn_elsewhere(file)
        foreign = file.targets.difference(self.mark.split("/"))
        if is_anothers or any(mark.startswith("data-") for mark in foreign):
            return "it was drawn from other data"
        if foreign:
            return "it has the same items, but was drawn by a run with other labels or settings"
        strays = listed - labels.drawn - labels.picked
        extends_a_sample = any(sample <= listed for sample in samples)
        if any_items or not samples or extends_a_sample or len(strays) <= MOST_STRAYS * len(listed):
            return None
        unknown = sorted(strays - everything)
        lacking = f", and its target lacks {listing(unknown, 3)}" if unknown else ""
        return f"{len(strays)} of its {len(listed)} items were not drawn by this run{lacking}"

    def _was_drawn_elsewhere(self, file: LabelFile) -> bool:
        """Return whether the file lists just the sample of another input, and means its items.

        An id that names an item of the target means that item, wherever it was drawn. The sample of
        a small batch is all of its rows, and a user may well label as many of the target's first
        rows. Only the random order distinguishes those two files.
        """
        listed = [item for item in file.rows["id"] if item]
        samples = [ids for ids in self.labels.drawn_elsewhere() if set(ids) == set(listed)]
        if self.labels.batch or not samples:
            return bool(samples)
        return _are_first_rows(self.ids) and (listed in samples or not _are_first_rows(listed))

    def answers_in(self, file: LabelFile, may_add: bool = False) -> dict[str, str]:
        """Return the answer for each id in the file, spelled as the run spells it."""
        known = self.labels.classes(self.run.summary().classes)
        task = load_task(self.run.model_folder("delivered")).extended(np.array(known, object))
        found = dict.fromkeys(file.answered["id"], CANNOT_TELL)
        return found | task.labels_in_file(file, may_add)

    def _store(self, file: LabelFile, may_add: bool, times: Mapping[str, datetime]) -> None:
        """Store the file's answers, but none that has been corrected since its time in `times`."""
        answers, is_outdated = self.answers_in(file, may_add), self.labels.is_outdated
        if old := [item for item in answers if is_outdated(item, answers[item], times.get(item))]:
            own = self.path(next(iter(self.stems)))
            warn(
                f"{file.name} has older labels for {listing(old, 3)}, which were corrected later. "
                f"The corrections stay. To change them, use acclimate label, or edit {own}."
            )
        for item in old:
            del answers[item]
        stored = self.labels.given
        if changed := [item for item, one in answers.items() if stored.get(item, one) != one]:
            warn(f"{file.name} changes the labels that were stored for {listing(changed, 3)}.")
        self.labels.label(answers, Path(file.name).name, times=file.times)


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
    """Return an item's parts. Images and clips are embedded, so Label Studio needs no files."""
    lanes = {f"image_{n}": picture for n, (_, picture) in enumerate(card.get("lanes", ()), 1)}
    table = dict([*card.get("prose", ()), *card.get("cells", ())])
    parts = {"image": card.get("picture"), **lanes, "audio": card.get("audio")}
    parts |= {"text": card.get("text"), "table": table}
    return {key: part for key, part in parts.items() if part}


def _config(keys: Sequence[str], classes: Sequence[str]) -> str:
    """Return the labelling config that shows the parts `keys`, and asks for a class or number."""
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
    """Yield the questions and answers of all annotators, or only of the ground truth if marked."""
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
