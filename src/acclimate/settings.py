"""The base of every typed configuration, and validation errors that name the key."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from acclimate.errors import AcclimateError


class Settings(BaseModel):
    """Frozen values that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


S = TypeVar("S", bound=Settings)


def filled(settings: S, **defaults: Any) -> S:
    """Return the settings with `defaults` for the keys that are unset."""
    unset = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    return settings.model_copy(update=unset)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the closest choice to a wrong word, or else all choices."""
    known = sorted(choices)
    if close := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}."


def validate(kind: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Build settings, or raise an error that names the first wrong key after `prefix`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = prefix + ".".join(str(part) for part in problem["loc"])
        key = key.removesuffix(".constrained-float")  # pydantic's name for one side of a union
        if problem["type"] == "extra_forbidden":
            hint = suggestion(str(problem["loc"][-1]), kind.model_fields)
            raise AcclimateError(f"Unknown recipe key {key!r}. {hint}") from error
        reason = problem["msg"].removeprefix("Value error, ")
        raise AcclimateError(f"Bad value {problem['input']!r} for {key!r}: {reason}.") from error
