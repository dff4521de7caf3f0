"""This process's memory, and the settings that only a command may change."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from acclimate.errors import AcclimateError

tuned = threading.Event()
"""Set in a process that is ours, where torch's global settings may be changed too."""


def tune_process() -> None:
    """Process-wide settings, so only the command applies them, never the library."""
    tuned.set()
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands every large tensor back to the system and faults it in again
        # at the next step, which costs about a fifth of a CPU step.
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 64 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def release_memory() -> None:
    """glibc keeps what was freed in small pieces, which large arrays cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        phrases = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(p in str(error).lower() for p in phrases):
            raise AcclimateError(f"Ran out of memory. {remedy}") from error
        raise
