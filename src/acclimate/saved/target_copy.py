"""RUN/target.arrow: a target that was given in memory, for the labelling page to show."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import feather

from acclimate.data.items import Items
from acclimate.data.margins import Margins
from acclimate.errors import AcclimateError
from acclimate.runs.array_files import RESTORE
from acclimate.runs.files import FORMAT_VERSION, atomic_path, check_version
from acclimate.runs.run import Run

FILE = "target.arrow"
MOST_CELLS = 50_000_000


def _column(cells: pd.Series) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, UnicodeError, OverflowError):  # Cells of several types.
        return pa.array(cells.map(lambda cell: ascii(cell).strip("'"), na_action="ignore"))


def save_target(run: Run, items: Items) -> None:
    """Tables, texts and lists of files. The features of anything larger are enough to update by."""
    content, aside = items.content, items.margins.aside
    if isinstance(content, pd.DataFrame):
        form, frame = "table", content
    elif isinstance(content, list):
        form, frame = "files", pd.DataFrame({"path": [str(path.resolve()) for path in content]})
    elif content.ndim == 1 and isinstance(content[0], str):
        form, frame = "texts", pd.DataFrame({"text": content})
    else:
        return
    if frame.size > MOST_CELLS:
        return
    parts = [pd.DataFrame({"id": items.ids}), frame, *([] if aside is None else [aside])]
    columns = [(str(name), _column(cells)) for part in parts for name, cells in part.items()]
    notes = {"version": FORMAT_VERSION, "kind": items.kind, "form": form, "width": frame.shape[1]}
    names, arrays = zip(*columns, strict=True)
    table = pa.table(list(arrays), list(names), metadata={"acclimate": json.dumps(notes)})
    with atomic_path(run / FILE) as scratch:
        feather.write_feather(table, str(scratch))


def load_target(run: Run) -> Items | None:
    if not (path := run / FILE).exists():
        return None
    try:
        table = feather.read_table(str(path), memory_map=False)
        table.validate(full=True)
        notes = json.loads(table.schema.metadata[b"acclimate"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise AcclimateError(f"{path} is damaged. {RESTORE}") from error
    check_version(notes["version"], path)
    ids, end = table.column(0).to_numpy(), 1 + notes["width"]
    frame, aside = (
        table.select(range(*ends)).to_pandas() for ends in ((1, end), (end, table.num_columns))
    )
    content: pd.DataFrame | np.ndarray | list[Path] = frame
    if notes["form"] == "files":
        content = list(map(Path, frame["path"]))
    elif notes["form"] == "texts":
        content = frame["text"].to_numpy(object)
    margins = Margins(aside=aside if aside.shape[1] else None)
    return Items("the run's target", ids, content, kind=notes["kind"], margins=margins)
