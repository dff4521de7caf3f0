"""Keeping an --out from overwriting what a run stores."""

from fnmatch import fnmatchcase
from pathlib import Path

from acclimate.errors import AcclimateError

OWN_NAMES = (
    *("*.json", "*.jsonl", "*.toml", "*.html", "*.safetensors", "*.arrow", "*.skops", ".lock"),
    *("predictions.csv", "baseline_predictions.csv", "adapted_predictions.csv"),
    *("pseudo_labels.csv", "audit.csv", "teach.csv", "models", "checkpoints", "batches"),
)
"""What a run has, or may have later. A user's own CSV or ONNX file may lie beside these."""


def refuse_own_file(out: Path) -> None:
    """The file may be any run's, and be named through a link or in another letter case."""
    for path in (out.resolve(), out.parent.resolve() / out.name):
        for part in (path, *path.parents):
            is_own = any(fnmatchcase(part.name.lower(), name) for name in OWN_NAMES)
            if is_own and (part.parent / "run.json").is_file():
                raise AcclimateError(
                    f"{out} belongs to the run in {part.parent}, which needs it. Choose another "
                    "--out."
                )
