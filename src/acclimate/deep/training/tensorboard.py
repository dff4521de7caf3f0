"""Optional TensorBoard logging of the same records as metrics.jsonl."""

import importlib.util
from pathlib import Path

from acclimate.errors import AcclimateError
from acclimate.runs.run import Record


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise AcclimateError("--tensorboard needs acclimate's 'tensorboard' extra. Install it.")
        from torch.utils.tensorboard import SummaryWriter

        # A resumed run logs its whole history again, so earlier events are purged.
        self.writer = SummaryWriter(folder, purge_step=0)
        self.written = 0

    def add(self, records: list[Record]) -> None:
        """`records` is the whole log so far."""
        for record in records[self.written :]:
            for name, value in record.items():
                if isinstance(value, float):
                    self.writer.add_scalar(f"{record['stage']}/{name}", value, record["step"])
        self.written = len(records)

    def close(self) -> None:
        self.writer.close()
