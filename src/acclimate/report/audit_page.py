"""RUN/audit.html and teach.html, on which a person labels items. They show no predictions."""

from acclimate.data.reading_options import Reading
from acclimate.data.sheets import target_mark
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import read
from acclimate.report.cards import card
from acclimate.report.html import write_page
from acclimate.runtime.progress import warn
from acclimate.runtime.shell import command
from acclimate.storage.run import Run

PICTURE_SIDE = 480


def write_audit_page(
    run: Run, sheet: str, labels: dict[str, str | None], classes: list[str]
) -> bool:
    """`labels` has each id to show, with the label that the run holds for it."""
    record = run.record()
    try:
        if not record["target"]:
            raise AcclimateError("The target was given in memory, not as a file.")
        items = read(
            record["target"],
            labelled=False,
            reading=Reading.of_run(record),
            like=record.get("kind"),
        )
        if items.fingerprint() != record["data"]["target"]:
            raise AcclimateError(f"{record['target']} has changed since the run.")
        place_of = {str(name): place for place, name in enumerate(items.ids)}
        cards = [card(items, place_of[name], PICTURE_SIDE) for name in labels]
    except (AcclimateError, KeyError) as error:
        (run / f"{sheet}.html").unlink(missing_ok=True)
        warn(f"No labelling page was written; fill in {sheet}.csv directly. {error}")
        return False
    sample = {
        "target": target_mark(record["data"]["target"]),
        "file": f"{sheet}.csv",
        "items": [{"id": name, "label": label} for name, label in labels.items()],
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
    return True
