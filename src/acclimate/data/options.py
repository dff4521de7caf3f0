"""What the user says about how inputs are to be read.

A new option is a key of `ReadingOptions`, a field of `Reading`, and its help in `cli.options`.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, signature
from numbers import Integral
from typing import Any, Self, TypeAlias, TypedDict, TypeVar, Unpack

from acclimate.errors import AcclimateError
from acclimate.settings import Settings

Names: TypeAlias = str | int | Iterable[str | int] | None
"""One column or several."""
Renames: TypeAlias = Mapping[Any, Any] | str | Iterable[str] | None
"""Old and new labels: a mapping, or each as "OLD=NEW"."""
F = TypeVar("F", bound=Callable[..., Any])


def column_key(name: object) -> str:
    """Return the form in which columns are compared: they match whatever their case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def _names(columns: Names) -> tuple[str, ...]:
    several = [columns] if isinstance(columns, str | int) else columns
    return () if several is None else tuple(map(str, several))


class ReadingOptions(TypedDict, total=False):
    """The keywords of the public functions. One that ends in _column names a column."""

    label_column: str
    id_column: str | int | None
    group_column: str | int | None
    time_column: str | None
    weight_column: str | int | None
    text_column: Names
    drop: Names
    categorical: Names
    encoding: str | None
    window: int | None
    step: int | None
    task: str | None
    rename_label: Renames


_LISTS = {"text_column": "text_columns", "drop": "dropped", "categorical": "categorical"}
"""The keywords that take several columns, and their fields."""


def _column_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Reading` that name columns, checking that each column has one role."""
    fields: dict[str, Any] = {}
    roles: dict[str, str] = {}
    for keyword in (key for key in options if key in _LISTS or key.endswith("_column")):
        names, flag = _names(options[keyword]), "--" + keyword.replace("_", "-")
        for name in names:
            other = roles.setdefault(column_key(name), flag)
            if other != flag and (other, flag) != ("--id-column", "--drop"):
                raise AcclimateError(
                    f"{other} and {flag} both name {name!r}. Give each column one role."
                )
        if keyword in _LISTS:
            fields[_LISTS[keyword]] = names
        elif len(names) > 1:
            raise AcclimateError(f"{flag} takes one column. Join several into one first.")
        elif names:
            fields[keyword] = names[0]
    return fields


def _renames(given: Renames) -> dict[str, str] | None:
    from acclimate.data.labels import class_name  # That module reads tables, which need this one.

    # Split at the first = that is not part of a label such as <=50K.
    texts = (re.split(r"(?<![<>!])=|$", text, maxsplit=1) for text in _names(given))
    renames: dict[str, str] = {}
    for pair in given.items() if isinstance(given, Mapping) else texts:
        old, new = map(class_name, pair)
        if not (old and new):
            raise AcclimateError(
                f"--rename-label takes OLD=NEW, such as Healthy=healthy, not '{old}={new}'."
            )
        if renames.setdefault(old, new) != new:
            raise AcclimateError(f"--rename-label gives {old!r} two new names. Choose one.")
    return renames or None


def _checked_encoding(encoding: str | None) -> str | None:
    try:
        b"text".decode(encoding or "ascii", "replace")
    except (LookupError, TypeError, ValueError) as error:
        raise AcclimateError(
            f"--encoding takes a name such as cp1250, latin-1 or shift_jis, not {encoding!r}."
        ) from error
    return encoding


def _checked_steps(flag: str, steps: object, least: int) -> int | None:
    if steps is not None and not (isinstance(steps, Integral) and int(steps) >= least):
        raise AcclimateError(f"{flag} takes a whole number of steps, {least} or more.")
    return None if steps is None else int(steps)


class Reading(Settings):
    """How to read inputs. It is stored in run.json, so that later inputs are read alike."""

    label_column: str = "label"
    id_column: str | None = None
    group_column: str | None = None
    """The column with each item's site, subject or batch."""
    time_column: str | None = None
    """The column that orders the folds. With `id_column`, it may order the steps of a series."""
    rows_are_items: bool = False
    """Set where the source has both those columns, but its ids do not repeat as a series' do."""
    weight_column: str | None = None
    """The column that says how much each source item counts."""
    rename_label: dict[str, str] | None = None
    """The label that is read in place of each of these, in every input."""
    text_columns: tuple[str, ...] = ()
    """The columns of free text. If none is given, they are recognised by their content."""
    dropped: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    encoding: str | None = None
    """The encoding of files that are not Unicode. By default it is guessed."""
    window: int | None = None
    """Recordings are cut into series of so many steps, which start `step` apart."""
    step: int | None = None
    names_classes: bool = True
    """Whether Hugging Face's numbered classes get their names."""
    task: str | None = None
    """Whether labels are classes or numbers. Without it, they are classes wherever they can be."""

    @property
    def named_columns(self) -> list[str]:
        """The columns that have a role, other than the dropped ones."""
        single = (name for field, name in self if field.endswith("_column"))
        return [*filter(None, single), *self.text_columns, *self.categorical]

    @property
    def has_rows_of_steps(self) -> bool:
        """Whether a table's row is a time step rather than an item."""
        is_long_table = self.time_column and self.id_column and not self.rows_are_items
        return bool(self.window or is_long_table)

    def renamed(self, label: str) -> str:
        """Apply --rename-label."""
        return self.rename_label.get(label, label) if self.rename_label else label

    def stated(self) -> dict[str, Any] | None:
        """Return the options that a repeated command must repeat. Labels are compared directly."""
        return self.model_dump(mode="json", exclude={"label_column"}, exclude_defaults=True) or None

    @classmethod
    def of_options(cls, **options: Unpack[ReadingOptions]) -> Self:
        """Check the keywords of a public function."""
        if unknown := options.keys() - _DEFAULTS.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = {**_DEFAULTS, **options}
        window = _checked_steps("--window", given["window"], least=2)
        if (step := _checked_steps("--step", given["step"], least=1)) and not window:
            raise AcclimateError("--step sets how far apart windows start, so it needs --window.")
        return cls(
            **_column_fields(given),
            rename_label=_renames(given["rename_label"]),
            encoding=_checked_encoding(given["encoding"]),
            window=window,
            step=step,
            task=given["task"],
        )

    @classmethod
    def of_run(cls, record: Mapping[str, Any]) -> Self:
        """Return the options that a run was made with, from its run.json."""
        noted = {key: record[key] for key in ("label_column", "names_classes")}
        return cls(**noted | (record["settings"]["reading"] or {}))


DEFAULT_READING = Reading()
_DEFAULTS: dict[str, Any] = {
    key: getattr(DEFAULT_READING, _LISTS.get(key, key)) for key in ReadingOptions.__annotations__
}


def with_reading_keywords(function: F) -> F:
    """Spell out a function's `**reading_options` in its signature, for `help` and `inspect`."""
    *parameters, _ = (usual := signature(function)).parameters.values()
    for name, kind in ReadingOptions.__annotations__.items():
        default = _DEFAULTS[name]
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    function.__signature__ = usual.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function
