"""RUN/audit.html and teach.html, on which a person labels items. They show no predictions."""

from acclimate.data.items import Items
from acclimate.data.sheets import target_mark
from acclimate.report.cards import card
from acclimate.report.html import write_page
from acclimate.runs.run import Run
from acclimate.runtime.shell import command

PICTURE_SIDE = 480


def write_audit_page(
    run: Run, sheet: str, items: Items, labels: list[str | None], classes: list[str]
) -> None:
    """`labels` are those that the run already holds for `items`."""
    cards = [card(items, position, PICTURE_SIDE) for position in range(len(items))]
    sample = {
        "target": target_mark(run.record()["data"]["target"]),
        "file": f"{sheet}.csv",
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
        cards=cards,
        name=folder.name,
        teaching=sheet == "teach",
        command=command("audit", folder, "--labels", sample["file"]),
    )
