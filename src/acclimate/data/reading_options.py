"""What the user says about how inputs are to be read."""

from collections.abc import Mapping
from typing import Any, Self

from acclimate.runtime.settings import Settings


class Reading(Settings):
    """Passed to every reader, and stored in run.json so that later inputs are read alike."""

    label_column: str = "label"
    id_column: str | None = None
    time_column: str | None = None
    """With `id_column`, it marks a long table: one row for each time step of each series."""
    text_columns: tuple[str, ...] = ()
    """Of free text. Without any, they are recognised by what they hold."""

    @classmethod
    def of_run(cls, record: Mapping[str, Any]) -> Self:
        return cls(label_column=record["label_column"], **record["settings"].get("reading") or {})

    def stated(self) -> dict[str, Any] | None:
        """The options that a repeated command must repeat. The labels are compared directly."""
        return self.model_dump(mode="json", exclude={"label_column"}, exclude_defaults=True) or None


DEFAULT_READING = Reading()
