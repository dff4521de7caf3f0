"""A run's folder: where each file lives, and who may write there."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import filelock
from pyarrow import ArrowException

from acclimate.errors import AcclimateError
from acclimate.files import PARTIAL_PREFIX, RESTORE, read_json, write_bytes, write_json, write_text
from acclimate.store import migrate
from acclimate.store.outputs import refuse_run_file
from acclimate.store.summary import Summary

Which = Literal["delivered", "adapted", "baseline"]
"""One of a run's models. The baseline is the one to beat, usually the source-only model."""
Record = dict[str, Any]
"""One line of metrics.jsonl."""
LOCK = ".lock"
SECONDS_WAITED = 600


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn an error in reading one of a run's files into a message for the user."""
    try:
        yield
    except AcclimateError:
        raise
    except (ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise AcclimateError(f"{path} is missing or damaged. {RESTORE}") from error


@dataclass(frozen=True)
class Run:
    """The folder of one `adapt`, `update` or `transfer`. `run / name` is a file in it."""

    folder: Path

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    @property
    def finished(self) -> bool:
        """Whether it has its summary, which is written last."""
        return (self / "summary.json").exists()

    @property
    def written(self) -> int | None:
        """When the summary was last written, by the run or by an audit. None if there is none."""
        return (self / "summary.json").stat().st_mtime_ns if self.finished else None

    def summary(self) -> Summary:
        """Read summary.json, or say why the folder has none."""
        if self.finished:
            with reporting_damage(path := self / "summary.json"):
                return Summary.model_validate(migrate.summary(read_json(path)))
        if (self / "run.json").exists():
            raise AcclimateError(
                f"The run in {self.folder} is not finished. Repeat its command to resume it."
            )
        problem = "is not a run's folder" if self.folder.exists() else "does not exist"
        raise AcclimateError(f"{self.folder} {problem}. Give the --out folder of acclimate adapt.")

    def write_summary(self, summary: Summary) -> None:
        write_json(self / "summary.json", summary.as_dict())

    def record(self) -> dict[str, Any]:
        """Return run.json: the settings, the data's fingerprints, the recipe and the plan."""
        return migrate.record(read_json(self / "run.json"), self.folder)

    def model_folder(self, which: Which) -> Path:
        if which not in ("delivered", "adapted", "baseline"):
            raise AcclimateError(f"Unknown model {which!r}. Choose delivered, adapted or baseline.")
        summary = self.summary()
        name = summary.models.get(summary.runnable if which == "delivered" else which)
        if name is None:
            raise AcclimateError(f"{self.folder} has no {which} model: {summary.reasons[0]}")
        return self / "models" / str(name)

    def refuse_worse_model(self, which: Which) -> None:
        """Refuse to use the run's model in place of the user's, if theirs is known to be better."""
        summary = self.summary() if which == "delivered" and self.finished else None
        if summary and summary.own_model and summary.verdict == "hurt":
            raise AcclimateError(
                f"Your own model is better than acclimate's, but {self.folder} holds only its "
                "predictions. Keep using your model, or ask for acclimate's with --model adapted."
            )

    def holds(self, settings: dict[str, Any], data: dict[str, str]) -> bool:
        """Return whether this same run was started here, and refuse a folder with anything else."""
        refuse_run_file(self.folder)
        if self.folder.exists() and not self.folder.is_dir():
            raise AcclimateError(f"{self.folder} is a file. Choose a folder for --out.")
        if not (self / "run.json").exists():
            if any(not file.name.startswith(".") for file in self.folder.glob("*")):
                raise AcclimateError(
                    f"{self.folder} already holds other files. Choose a new or empty --out folder."
                )
            return False
        saved, wanted = self.record(), json.loads(json.dumps(settings))
        known = migrate.fingerprints(saved["data"], data)
        if changed := [key for key in wanted if wanted[key] != saved["settings"].get(key)]:
            problem = f"with other settings ({', '.join(changed)})"
        elif changed := [key for key in data | known if data.get(key) != known.get(key)]:
            problem = f"on other data: the {changed[0]} has changed"
        else:
            return True
        raise AcclimateError(
            f"{self.folder} holds {'a finished run' if self.finished else 'earlier work'} "
            f"{problem}. Choose another --out folder, or delete this one."
        )

    def begin(self, settings: dict[str, Any], data: dict[str, str], **notes: Any) -> None:
        """Write run.json, which marks the folder as this run's."""
        write_json(self / "run.json", {"settings": settings, "data": data, **notes})

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Lock the folder. The operating system holds the lock, so a kill cannot leave it stuck."""
        lock = filelock.FileLock(self / LOCK, timeout=SECONDS_WAITED if wait else 0)
        is_new = not self.folder.exists()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout as error:
            problem = f"Another process is working in {self.folder}."
            if wait:
                raise AcclimateError(f"{problem} Try again when it has ended.") from error
            raise AcclimateError(f"{problem} Wait for it, or choose another --out.") from error
        except OSError as error:
            raise AcclimateError(f"Cannot write to {self.folder}: {error.strerror}.") from error
        try:
            for leftover in self.folder.rglob(f"{PARTIAL_PREFIX}*"):
                leftover.unlink()
            yield
        finally:
            lock.release()
            if is_new and {file.name for file in self.folder.iterdir()} <= {LOCK}:
                shutil.rmtree(self.folder, ignore_errors=True)  # A refused run leaves no trace.

    def write_metrics(self, records: list[Record]) -> None:
        write_text(self / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in records))

    def metrics(self) -> list[Record]:
        return [json.loads(line) for line in (self / "metrics.jsonl").read_text().splitlines()]

    def keep_network_files(self, files: Mapping[str, bytes]) -> None:
        """Store the config and preprocessing of the user's network, to be exported with it."""
        for name, content in files.items():
            write_bytes(self / "network" / name, content)

    def network_files(self) -> dict[str, bytes]:
        return {path.name: path.read_bytes() for path in (self / "network").glob("[!.]*")}

    def drop_checkpoints(self) -> None:
        shutil.rmtree(self / "checkpoints", ignore_errors=True)
