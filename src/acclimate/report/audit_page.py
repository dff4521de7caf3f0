"""The page beside each sheet, on which a person labels its items. It shows no predictions."""

import hashlib
import json
from pathlib import PurePosixPath

from acclimate.data.items import Items
from acclimate.data.sheets import target_mark
from acclimate.report.cards import cards
from acclimate.report.html import write_page
from acclimate.runs.run import Run
from acclimate.runtime.shell import command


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
