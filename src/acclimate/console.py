"""Talking to the user: messages, warnings and progress on stderr, and their wording."""

import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from acclimate.errors import AcclimateWarning

SECONDS_BETWEEN_LINES = 15
"""How often a line of progress is printed, where there is no terminal to show a bar."""
_silenced = ContextVar("silenced", default=False)
_is_news: ContextVar[Callable[[str], bool]] = ContextVar("is_news", default=lambda _: True)
_listener: ContextVar[Callable[[str], None]] = ContextVar("listener", default=lambda _: None)
T = TypeVar("T")


@contextmanager
def set_to(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Set a context variable for a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def silenced(active: bool = True) -> AbstractContextManager[None]:
    """Hide messages and progress for a block. Warnings still show."""
    return set_to(_silenced, active or _silenced.get())


def warning_only_if(is_news: Callable[[str], bool]) -> AbstractContextManager[None]:
    """Drop the warnings of a block for which `is_news` is false."""
    return set_to(_is_news, is_news)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Put the warnings of a block into a list, and do not issue them."""
    messages: list[str] = []
    with warning_only_if(lambda message: bool(messages.append(message))):  # type: ignore[func-returns-value]
        yield messages


def overheard(listener: Callable[[str], None]) -> AbstractContextManager[None]:
    """Also give the messages of a block to `listener`."""
    return set_to(_listener, listener)


def in_background(work: Callable[[], T]) -> Future[T]:
    """Start the work in a thread that, unlike an executor's, does not hold up Ctrl-C."""
    result = Future[T]()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


def is_first_process() -> bool:
    """Return whether this process prints. Of several ranks, only the first does."""
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print a message on stderr, once for all ranks."""
    _listener.get()(message)
    if is_first_process() and not _silenced.get():
        print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Issue an `AcclimateWarning`, once for all ranks."""
    if is_first_process() and _is_news.get()(message):
        # With no registry Python shows it every time, as a second run on the same data needs.
        warnings.warn_explicit(message, AcclimateWarning, "acclimate", 0, registry=None)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Show our own warnings as a command should, without Python's place and category."""
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if category is AcclimateWarning:
            print(f"Warning: {message}", file=sys.stderr, flush=True)
        else:
            usual(message, category, *place, **more)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = usual


@contextmanager
def track(title: str, total: int, start: int = 0) -> Iterator[Callable[[int], None]]:
    """Show progress, as a bar or as lines. Yield a function to call with the units done so far."""
    if sys.stderr.isatty() and is_first_process() and not _silenced.get():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(title), total=total, completed=start)
            yield lambda done: bar.update(task, completed=done)
        return

    began = last_line = time.monotonic()

    def log(done: int) -> None:
        nonlocal last_line
        now = time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LINES and done > start:
            last_line = now
            left = (now - began) / (done - start) * (total - done)
            say(f"{title}: {done}/{total}, {duration(left)} left")

    yield log


# Numbers in messages and pages


def duration(seconds: float) -> str:
    """Write a time in seconds, minutes or hours."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def counted(number: float, noun: str) -> str:
    """Write a whole number with its noun, as in "1 point" and "1,200 labels"."""
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def amount(number: float) -> str:
    """Write a number to three significant figures, or in full from 100 up: 7.50, 136,204."""
    if not number:
        return "0"
    return f"{number:,.0f}" if 100 <= abs(number) < 1e15 else f"{number:#.3g}".removesuffix(".")


# Commands to suggest, written so that they work when pasted


def _program() -> list[str]:
    """Return how this process was started. An environment that is not active is not on PATH."""
    started = Path(sys.argv[0] if sys.argv else "")
    if started.parts[-2:] == ("acclimate", "__main__.py"):
        return [sys.executable, "-m", "acclimate"]
    found = shutil.which("acclimate")
    if started.stem == "acclimate" and not (found and Path(found).resolve() == started.resolve()):
        return [sys.argv[0]]
    return ["acclimate"]


def _word(argument: object) -> str:
    """Write an argument so that a path cannot be taken for a flag."""
    is_flag_like = isinstance(argument, Path) and str(argument).startswith("-")
    return f".{os.sep}{argument}" if is_flag_like else str(argument)


def quoted(*words: str) -> str:
    """Join words for this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def command(*arguments: object) -> str:
    """Write the acclimate command with these arguments."""
    return quoted(*_program(), *map(_word, arguments))


def unused_path(wanted: Path) -> Path:
    """Return `wanted`, numbered if need be, so that a suggested command overwrites nothing."""
    path, number = wanted, 1
    while path.exists():
        number += 1
        path = wanted.with_stem(f"{wanted.stem}-{number}")
    return path
