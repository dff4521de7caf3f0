"""RUN/audit.html and teach.html, on which a person labels items. They show no predictions."""

import hashlib
import json

from acclimate.data.items import Items
from acclimate.data.sheets import target_mark
from acclimate.report.cards import cards
from acclimate.report.html import write_page
from acclimate.runs.run import Run
from acclimate.runtime.shell import command


def _run_key(run: Run) -> str:
    """Names the run in a browser's storage. Another on the same target may ask another question."""
    identity = [str(run.folder.resolve()), run.record()["data"]]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


def write_audit_page(
    run: Run, sheet: str, items: Items, labels: list[str | None], classes: list[str]
) -> None:
    """`labels` are those that the run already holds for `items`."""
    sample = {
        "run": _run_key(run),
        "target": target_mark(run.record()["data"]["target"]),
        "sheet": sheet,
        "items": [
            {"id": str(name), "label": label} for name, label in zip(items.ids, labels, strict=True)
        ],
        "classes": classes,
    }
    folder = run.folder.resolve()
    write_page(
        run / f"{sheet}.html",
        "audit.html",
        sample=sample,
        cards=cards(items, range(len(items))),
        name=folder.name,
        teaching=sheet == "teach",
        command=command("audit", folder, "--labels"),
    )
