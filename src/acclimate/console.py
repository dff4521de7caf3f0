"""Messages and progress on stderr: bars on a terminal, plain lines anywhere else."""

import os
import shlex
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from acclimate.errors import AcclimateWarning

# Messages and progress on stderr: bars on a terminal, plain lines anywhere else.

SECONDS_BETWEEN_LINES = 15
_silenced = ContextVar("silenced", default=False)
_is_news: ContextVar[Callable[[str], bool]] = ContextVar("is_news", default=lambda _: True)


@contextmanager
def silenced(active: bool = True) -> Iterator[None]:
    """Hide messages and progress. Warnings still show."""
    token = _silenced.set(active or _silenced.get())
    try:
        yield
    finally:
        _silenced.reset(token)


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_first_process() and not _silenced.get():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def warning_only_if(is_news: Callable[[str], bool]) -> Iterator[None]:
    token = _is_news.set(is_news)
    try:
        yield
    finally:
        _is_news.reset(token)


def warn(message: str) -> None:
    if _is_first_process() and _is_news.get()(message):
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


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def track(title: str, total: int, start: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of units done so far."""
    if sys.stderr.isatty() and _is_first_process() and not _silenced.get():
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


# Small pieces of English that messages and pages share.


def counted(number: float, noun: str) -> str:
    """As in "1 point" and "1,200 labels". The number is rounded to a whole one."""
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def amount(number: float) -> str:
    """To three significant figures, or in full from 100 up: 0.0412, 7.50, 136,204."""
    if not number:
        return "0"
    return f"{number:,.0f}" if 100 <= abs(number) < 1e15 else f"{number:#.3g}".removesuffix(".")


# Commands to show to the user, written so that they work when pasted.


def _program() -> list[str]:
    """As this process was started, since an environment that is not activated is not on PATH."""
    started = Path(sys.argv[0] if sys.argv else "")
    if started.parts[-2:] == ("acclimate", "__main__.py"):
        return [sys.executable, "-m", "acclimate"]
    found = shutil.which("acclimate")
    if started.stem == "acclimate" and not (found and Path(found).resolve() == started.resolve()):
        return [sys.argv[0]]
    return ["acclimate"]


def _word(argument: object) -> str:
    is_flag_like = isinstance(argument, Path) and str(argument).startswith("-")
    return f".{os.sep}{argument}" if is_flag_like else str(argument)


def quoted(*words: str) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def command(*arguments: object) -> str:
    return quoted(*_program(), *map(_word, arguments))


def unused_path(wanted: Path) -> Path:
    """`wanted`, numbered if need be, so that a suggested command overwrites nothing."""
    path, number = wanted, 1
    while path.exists():
        number += 1
        path = wanted.with_stem(f"{wanted.stem}-{number}")
    return path
