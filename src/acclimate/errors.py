"""The errors and warnings that reach users as a message instead of a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class AcclimateError(ValueError):
    """Something the user can put right. The message says what to change."""


class CollapseError(AcclimateError):
    """Training degenerated. The message gives the cause and a remedy."""


class AcclimateWarning(UserWarning):
    """Something the user should know about, though the work goes on."""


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
