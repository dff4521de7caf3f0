"""What the user says about how inputs are to be read."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeAlias

from acclimate.errors import AcclimateError
from acclimate.runtime.settings import Settings

Names: TypeAlias = str | int | Iterable[str | int] | None
"""One column or several."""


def column_key(name: object) -> str:
    """Columns match whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def _names(columns: Names) -> tuple[str, ...]:
    several = [columns] if isinstance(columns, str | int) else columns
    return () if several is None else tuple(map(str, several))


class Reading(Settings):
    """Passed to every reader, and stored in run.json so that later inputs are read alike."""

    label_column: str = "label"
    id_column: str | None = None
    time_column: str | None = None
    """With `id_column`, it marks a long table: one row for each time step of each series."""
    text_columns: tuple[str, ...] = ()
    """Of free text. Without any, they are recognised by what they hold."""
    dropped: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    encoding: str | None = None
    """Of files that are not Unicode. Without it, it is guessed."""

    @property
    def named_columns(self) -> list[str]:
        names = self.label_column, self.id_column, self.time_column
        return [*filter(None, names), *self.text_columns, *self.categorical]

    @classmethod
    def of_options(
        cls,
        label_column: str = "label",
        id_column: str | int | None = None,
        time_column: str | None = None,
        text_column: Names = (),
        drop: Names = (),
        categorical: Names = (),
    ) -> Self:
        """From the keywords of the public functions."""
        stated = {
            "--label-column": _names(label_column),
            "--id-column": _names(id_column),
            "--time-column": _names(time_column),
            "--text-column": _names(text_column),
            "--drop": _names(drop),
            "--categorical": _names(categorical),
        }
        if len(stated["--id-column"]) > 1:
            raise AcclimateError("--id-column takes one column. Join several into one first.")
        first: dict[str, str] = {}
        for flag, names in stated.items():
            for name in names:
                other = first.setdefault(column_key(name), flag)
                if other != flag and (other, flag) != ("--id-column", "--drop"):
                    raise AcclimateError(
                        f"{other} and {flag} both name {name!r}. Give each column one role."
                    )
        return cls(
            label_column=label_column,
            id_column=next(iter(stated["--id-column"]), None),
            time_column=time_column,
            text_columns=stated["--text-column"],
            dropped=stated["--drop"],
            categorical=stated["--categorical"],
        )

    @classmethod
    def of_run(cls, record: Mapping[str, Any]) -> Self:
        return cls(label_column=record["label_column"], **record["settings"].get("reading") or {})

    def stated(self) -> dict[str, Any] | None:
        """The options that a repeated command must repeat. The labels are compared directly."""
        return self.model_dump(mode="json", exclude={"label_column"}, exclude_defaults=True) or None


DEFAULT_READING = Reading()
