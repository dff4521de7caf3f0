"""Checks that --out overwrites neither a run's files nor the user's own.

The theory lab uses this too, so it imports nothing that reads data.
"""

import csv
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from acclimate.errors import AcclimateError

RUN_FILES = (
    *("*.json", "*.jsonl", "*.toml", "*.html", "*.safetensors", "*.arrow", "*.skops", ".lock"),
    *("predictions.csv", "baseline_predictions.csv", "adapted_predictions.csv"),
    *("pseudo_labels.csv", "audit.csv", "teach.csv", "models", "checkpoints", "batches", "network"),
)
"""What a run has, or may have later. The user's CSV or ONNX files may be kept beside these."""


def refuse_run_file(out: Path) -> None:
    """Stop if `out` is a file of any run, also through a link or in another letter case."""
    for path in (out.resolve(), out.parent.resolve() / out.name):
        for part in (path, *path.parents):
            is_taken = any(fnmatchcase(part.name.lower(), name) for name in RUN_FILES)
            if is_taken and (part.parent / "run.json").is_file():
                raise AcclimateError(
                    f"{out} belongs to the run in {part.parent}, which needs it. Choose another "
                    "--out."
                )


def refuse_other_file(out: Path, kind: str, is_earlier_output: Callable[[Path], bool]) -> None:
    """Stop unless `out` is new, empty, or an earlier output of this `kind`."""
    refuse_run_file(out)
    is_replaceable = os.path.isfile(out) and (not out.stat().st_size or is_earlier_output(out))
    if os.path.exists(out) and not is_replaceable:
        raise AcclimateError(
            f"{out} already exists, and is not {kind} that acclimate wrote. Choose another --out, "
            "or delete it first."
        )


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `out`, whole, only if the block finishes."""
    refuse_run_file(out)
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise AcclimateError(f"{out} is not a new or empty folder. Choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out.resolve().parent) as scratch:
            (folder := Path(scratch, "exported")).mkdir()
            yield folder
            if out.exists():
                out.resolve().rmdir()
            folder.rename(out.resolve())
    except OSError as error:
        raise AcclimateError(f"Cannot write {out}: {error.strerror or error}.") from error


def holds_predictions(path: Path) -> bool:
    """Return whether the file has the columns that `predict` writes, and none that a user added."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        header = next(csv.reader([file.readline(csv.field_size_limit())]))
    if header[:3] != ["id", "label", "confidence"]:
        return header == ["id", "label", "low", "high"]
    return all(name in ("action", "novelty") or name.startswith("p_") for name in header[3:])
