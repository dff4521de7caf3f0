"""The sheets that a run hands out to be labelled, and taking them back in. Labels stay text."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import numpy as np
import pandas as pd

from acclimate.console import command, warn
from acclimate.data.items import Items
from acclimate.data.label_files import (
    OTHER,
    Sheet,
    is_named_as_drawn,
    matched,
    read_sheet,
    target_mark,
)
from acclimate.data.options import Reading
from acclimate.data.tables import listing, write_csv
from acclimate.errors import AcclimateError
from acclimate.labels import label_studio
from acclimate.models.tasks.base import Task
from acclimate.report.html import cards, write_page
from acclimate.store.labels import Labels
from acclimate.store.model_files import load_task
from acclimate.store.run import Run

# The sheets that a run hands out to be labelled, and taking them back in. Labels stay text.

Given: TypeAlias = Path | pd.DataFrame
"""A filled-in sheet, as the user gives it."""
MOST_STRAYS = 0.1


def write_sheet(path: Path, ids: Sequence[str], labels: Labels) -> None:
    write_csv(
        path, pd.DataFrame({"id": ids, "label": [labels.given.get(item, "") for item in ids]})
    )


def choices(labels: Labels, classes: Sequence[str]) -> list[str]:
    """What a labeller may pick from. A number is typed instead."""
    known = [label for label in labels.classes(classes) if label != OTHER]
    return [*known, OTHER] if classes else []


def sheet_task(run: Run, labels: Labels) -> Task:
    """It reads a sheet's labels, and knows every class that the run has met."""
    known = np.array(labels.classes(run.summary().classes), object)
    return load_task(run.model_folder("delivered")).extended(known)


def read_labels(run: Run, given: Given, ids: np.ndarray) -> Sheet:
    """From a table or Label Studio's export, with each id spelt as in `ids`."""
    reading = Reading.of_run(run.record())
    if (exported := label_studio.read_export(given, reading.id_column)) is None:
        sheet = read_sheet(given, reading.id_column)
    else:
        sheet = read_sheet(exported)
        sheet = replace(sheet, name=str(given)) if isinstance(given, Path) else sheet
    return matched(sheet.renamed(reading), ids.tolist())


def check_known(sheet: Sheet, ids: np.ndarray, owner: str, remedy: str) -> None:
    if unknown := set(sheet.rows["id"][sheet.rows["label"] != ""]) - set(ids):
        raise AcclimateError(
            f"{sheet.name} labels ids that {owner} lacks: {listing(sorted(unknown), 3)}. {remedy}"
        )


def target_sheet(
    run: Run, labels: Labels, given: Given, ids: np.ndarray, any_items: bool = False
) -> Sheet:
    """Row numbers fit any table, so another run's sheet would pass with labels of other rows.

    With `any_items` the user may have chosen the items, unless the file is named as a sheet is.
    """
    sheet = read_labels(run, given, ids)
    any_items &= not is_named_as_drawn(given)

    def refuse(sign: str) -> AcclimateError:
        return AcclimateError(
            f"{sheet.name} belongs to another run: {sign}. Give a sheet drawn from {run.folder}."
        )

    if sheet.targets - {target_mark(labels.data)}:
        raise refuse("it was drawn from other data")
    listed, samples = set(sheet.rows["id"]) - {""}, list(map(set, labels.sheets.values()))
    strays = listed - labels.drawn - labels.picked
    extends_a_sample = any(sample <= listed for sample in samples)
    if samples and not (any_items or extends_a_sample) and len(strays) > MOST_STRAYS * len(listed):
        unknown = f", and its target lacks {listing(sorted(strays - set(ids)), 3)}"
        raise refuse(
            f"{len(strays)} of its {len(listed)} items were not drawn for this one"
            + unknown * bool(strays - set(ids))
        )
    check_known(sheet, ids, "the run's target", f"Use the ids of {run / 'predictions.csv'}.")
    return sheet


def take_in(run: Run, labels: Labels, sheet: Sheet, may_add: bool = False) -> int:
    """A later label corrects an earlier one, and a blank leaves it. Returns how many it has."""
    found = sheet_task(run, labels).sheet_labels(sheet, may_add)
    if changed := [item for item in found if labels.given.get(item, found[item]) != found[item]]:
        warn(f"{sheet.name} changes the labels that were stored for {listing(changed, 3)}.")
    labels.label(found, Path(sheet.name).name)
    return len(found)


def take_in_own(run: Run, labels: Labels, ids: np.ndarray, may_add: bool = False) -> None:
    """What was typed into the target's sheets since they were written."""
    for name in ("audit", "teach"):
        if (path := run / f"{name}.csv").exists():
            take_in(run, labels, target_sheet(run, labels, path, ids), may_add)


# The page beside each sheet, on which a person labels its items. It shows no predictions.


def _run_key(run: Run, batch_sheet: list[str]) -> str:
    """Names the run in a browser's storage. Another on the same target may ask another question."""
    identity = [str(run.folder.resolve()), run.record()["data"], *batch_sheet]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


def write_audit_page(
    run: Run,
    sheet: str,
    items: Items,
    labels: list[str | None],
    classes: list[str],
    advice: str = "",
    batch: tuple[str, str] | None = None,
) -> None:
    """`labels` are those that the run already holds for `items`.

    For a monitored batch's sheet, `batch` is its fingerprint and the command that scores it.
    """
    folder = run.folder.resolve()
    data, scoring = batch or (run.record()["data"]["target"], command("audit", folder, "--labels"))
    sample = {
        "run": _run_key(run, [sheet] if batch else []),
        "target": target_mark(data),
        "sheet": PurePosixPath(sheet).name,
        "items": [
            {"id": str(name), "label": label} for name, label in zip(items.ids, labels, strict=True)
        ],
        "classes": classes,
    }
    write_page(
        run / f"{sheet}.html",
        "audit.html",
        sample=sample,
        cards=cards(items, range(len(items))),
        name=folder.name,
        subject="a sample of the batch" if batch else "the audit sample",
        advice=advice,
        command=scoring,
    )
