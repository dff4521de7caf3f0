"""Reading inputs for a finished run: its own target again, or new ones in the same way."""

import numpy as np

from acclimate.data.inputs import Input
from acclimate.data.items import Items
from acclimate.data.reading_options import Reading
from acclimate.errors import AcclimateError
from acclimate.modalities.reading import read
from acclimate.runs.run import Run
from acclimate.saved.model_files import load_layout
from acclimate.saved.target_copy import load_target


def read_like(run: Run, given: Input, labelled: bool = False, is_source: bool = False) -> Items:
    record = run.record()
    kind = record.get("kind") or load_layout(run / "models/baseline").kind
    reading = Reading.of_run(record)
    return read(given, labelled=labelled, reading=reading, like=kind, is_source=is_source)


def read_target(run: Run) -> Items:
    record = run.record()
    if not record["target"]:
        if (kept := load_target(run)) is None:
            raise AcclimateError("The target was given in memory, not as a file.")
        return kept
    items = read_like(run, record["target"])
    if items.fingerprint(saved := record["data"]["target"]) != saved:
        raise AcclimateError(f"{record['target']} has changed since the run.")
    return items


def with_ids(items: Items, ids: np.ndarray) -> Items:
    """The items that have those ids of predictions.csv, in that order."""
    place_of = {str(name): place for place, name in enumerate(items.ids)}
    if missing := [name for name in ids if name not in place_of]:
        raise AcclimateError(f"{items.name} no longer has the item {missing[0]!r}.")
    return items.select(np.array([place_of[name] for name in ids], np.int64))
