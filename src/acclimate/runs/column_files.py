"""RUN/DOMAIN_columns.arrow: a sample of a domain's columns as they came.

Later batches are compared with it. Runs whose data has no columns, and older runs, have none.
"""

from collections.abc import Mapping
from typing import Literal

import pandas as pd
import pyarrow as pa
from pyarrow import feather

from acclimate.errors import AcclimateError
from acclimate.runs.files import FORMAT_VERSION, atomic_path, check_version
from acclimate.runs.run import Run

Domain = Literal["source", "target"]


def save_columns(run: Run, domain: Domain, columns: Mapping[str, pd.Series]) -> None:
    if not columns:
        return
    arrays = {name: pa.array(cells) for name, cells in columns.items()}
    table = pa.table(arrays, metadata={"format_version": str(FORMAT_VERSION)})
    with atomic_path(run / f"{domain}_columns.arrow") as scratch:
        feather.write_feather(table, str(scratch))


def load_columns(run: Run, domain: Domain) -> dict[str, pd.Series]:
    """Empty if the run kept none."""
    if not (path := run / f"{domain}_columns.arrow").exists():
        return {}
    try:
        table = feather.read_table(str(path), memory_map=False)
        table.validate(full=True)
        version = int(table.schema.metadata[b"format_version"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise AcclimateError(f"{path} is damaged. Restore it from a copy of the run.") from error
    check_version(version, path)
    return dict(table.to_pandas().items())
