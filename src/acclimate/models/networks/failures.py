"""Turning an error from a library, or from the user's own code, into a one-line message."""

from collections.abc import Iterator
from contextlib import contextmanager

from acclimate.errors import AcclimateError


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, or the name of its type if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def explained(message: str, kinds: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    """Turn an error in the block into an `AcclimateError` with `message` and the original reason.

    By default it catches every error, because other people's code may raise any type.
    """
    try:
        yield
    except AcclimateError:
        raise
    except kinds as error:
        raise AcclimateError(f"{message} The error was: {first_line(error)}") from error
