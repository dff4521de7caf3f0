"""Commands to show to the user, written so that they work when pasted."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path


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
