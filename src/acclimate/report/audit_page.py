"""RUN/audit.html, on which a person labels the audit's sample. It shows no predictions."""

from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.inputs import read
from acclimate.data.items import Items
from acclimate.data.tables import as_text_cell
from acclimate.errors import AcclimateError
from acclimate.modalities.images import decoding as images
from acclimate.report.html import picture, write_page
from acclimate.runtime.progress import warn
from acclimate.storage.run import Run

PICTURE_SIDE = 480
COLUMNS_SHOWN = 40


def _card(items: Items, position: int) -> dict[str, Any]:
    content = items.content
    if isinstance(content, pd.DataFrame):
        cells = content.iloc[position, :COLUMNS_SHOWN]
        return {"cells": [[str(name), str(value)] for name, value in cells.items()]}
    pixels = (
        content[position] if isinstance(content, np.ndarray) else images.decode(content[position])
    )
    return {"picture": picture(pixels, PICTURE_SIDE)}


def write_audit_page(run: Run, ids: list[str], classes: list[str]) -> bool:
    record = run.record()
    try:
        if not record["target"]:
            raise AcclimateError("The target was given in memory, not as a file.")
        items = read(record["target"], labelled=False, label_column=record["label_column"])
        if items.fingerprint() != record["data"]["target"]:
            raise AcclimateError(f"{record['target']} has changed since the run.")
        place_of = {str(name): place for place, name in enumerate(items.ids)}
        cards = [{"id": as_text_cell(name)} | _card(items, place_of[name]) for name in ids]
    except (AcclimateError, KeyError) as error:
        (run / "audit.html").unlink(missing_ok=True)
        warn(f"No labelling page was written; fill in audit.csv directly. {error}")
        return False
    choices = [{"name": name, "cell": as_text_cell(name)} for name in classes]
    sample = {"key": record["data"]["target"], "cards": cards, "choices": choices}
    write_page(run / "audit.html", "audit.html", sample=sample, name=run.folder.resolve().name)
    return True
