"""What the user says about how inputs are to be read.

A new option is a key of `ReadingOptions`, a field of `Reading`, and its help in `cli.options`.
"""

import inspect
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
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
    """Columns match whatever their case and spacing."""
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


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _check_one_role_each(columns: Mapping[str, tuple[str, ...]]) -> None:
    first: dict[str, str] = {}
    for keyword, names in columns.items():
        for name in names:
            other = first.setdefault(column_key(name), keyword)
            if other != keyword and (other, keyword) != ("id_column", "drop"):
                raise AcclimateError(
                    f"{_flag(other)} and {_flag(keyword)} both name {name!r}. Give each column "
                    "one role."
                )


def _old_and_new(text: str) -> tuple[str, str]:
    """Split at the first = that is not part of a label such as <=50K."""
    old, *new = re.split(r"(?<![<>!])=", text, maxsplit=1)
    return old, "".join(new)


def _renames(given: Renames) -> dict[str, str] | None:
    from acclimate.data.labels import class_name  # That module reads tables, which need this one.

    texts = () if isinstance(given, Mapping) else _names(given)
    pairs = given.items() if isinstance(given, Mapping) else map(_old_and_new, texts)
    renames: dict[str, str] = {}
    for old, new in (map(class_name, pair) for pair in pairs):
        if not (old and new):
            raise AcclimateError(
                f"--rename-label takes OLD=NEW, such as Healthy=healthy, not '{old}={new}'."
            )
        if renames.setdefault(old, new) != new:
            raise AcclimateError(f"--rename-label gives {old!r} two new names. Choose one.")
    return renames or None


def _check_encoding(encoding: str | None) -> None:
    try:
        b"text".decode(encoding or "ascii", "replace")
    except (LookupError, TypeError, ValueError) as error:
        raise AcclimateError(
            f"--encoding takes a name such as cp1250, latin-1 or shift_jis, not {encoding!r}."
        ) from error


def _check_windows(window: object, step: object) -> None:
    for flag, steps, least in (("--window", window, 2), ("--step", step, 1)):
        if steps is not None and not (isinstance(steps, Integral) and int(steps) >= least):
            raise AcclimateError(f"{flag} takes a whole number of steps, {least} or more.")
    if step and not window:
        raise AcclimateError("--step is how far apart windows start, so it needs --window.")


class Reading(Settings):
    """Passed to every reader, and stored in run.json so that later inputs are read alike."""

    label_column: str = "label"
    id_column: str | None = None
    group_column: str | None = None
    """It names each item's site, subject or batch."""
    time_column: str | None = None
    """It orders the folds. With `id_column`, a row is instead one time step of one series."""
    weight_column: str | None = None
    """It says how much each source item counts."""
    rename_label: dict[str, str] | None = None
    """The label that is read in place of each of these, in every input."""
    text_columns: tuple[str, ...] = ()
    """Of free text. Without any, they are recognised by what they hold."""
    dropped: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    encoding: str | None = None
    """Of files that are not Unicode. Without it, it is guessed."""
    window: int | None = None
    """Recordings are cut into series of so many steps, which start `step` apart."""
    step: int | None = None
    names_classes: bool = True
    """Whether Hugging Face's numbered classes get their names. Older runs learnt the numbers."""
    task: str | None = None
    """Whether labels are classes or numbers. Without it, they are classes wherever they can be."""

    @property
    def named_columns(self) -> list[str]:
        single = (name for field, name in self if field.endswith("_column"))
        return [*filter(None, single), *self.text_columns, *self.categorical]

    @property
    def has_rows_of_steps(self) -> bool:
        """Whether a table's row is a time step rather than an item."""
        return bool((self.time_column and self.id_column) or self.window)

    def renamed(self, label: str) -> str:
        return self.rename_label.get(label, label) if self.rename_label else label

    @classmethod
    def of_options(cls, **options: Unpack[ReadingOptions]) -> Self:
        if unknown := options.keys() - ReadingOptions.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given: dict[str, Any] = keyword_defaults() | dict(options)
        columns = {
            keyword: _names(given.pop(keyword))
            for keyword in list(given)
            if keyword in _LISTS or keyword.endswith("_column")
        }
        for keyword, names in columns.items():
            if keyword in _LISTS:
                given[_LISTS[keyword]] = names
            elif len(names) > 1:
                raise AcclimateError(
                    f"{_flag(keyword)} takes one column. Join several into one first."
                )
            elif names:
                given[keyword] = names[0]
        given["rename_label"] = _renames(given["rename_label"])
        _check_one_role_each(columns)
        _check_encoding(given["encoding"])
        _check_windows(given["window"], given["step"])
        return cls(**{key: int(v) if isinstance(v, Integral) else v for key, v in given.items()})

    @classmethod
    def of_run(cls, record: Mapping[str, Any]) -> Self:
        noted = {key: record.get(key, False) for key in ("label_column", "names_classes")}
        return cls(**noted | (record["settings"].get("reading") or {}))

    def stated(self) -> dict[str, Any] | None:
        """The options that a repeated command must repeat. The labels are compared directly."""
        return self.model_dump(mode="json", exclude={"label_column"}, exclude_defaults=True) or None


DEFAULT_READING = Reading()


def keyword_defaults() -> dict[str, Any]:
    keywords = ReadingOptions.__annotations__
    return {keyword: getattr(DEFAULT_READING, _LISTS.get(keyword, keyword)) for keyword in keywords}


def with_reading_keywords(function: F) -> F:
    """Spells out a function's `**reading_options` in its signature, for `help` and `inspect`."""
    signature, types = inspect.signature(function), ReadingOptions.__annotations__
    *own, _ = signature.parameters.values()
    own += [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=usual, annotation=types[name]
        )
        for name, usual in keyword_defaults().items()
    ]
    function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    return function
