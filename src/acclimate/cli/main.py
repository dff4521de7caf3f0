"""The entry point: the list of commands, and how errors and interruptions end them."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys

import typer

from acclimate.cli import commands, studies
from acclimate.cli.options import as_command
from acclimate.console import plain_warnings
from acclimate.errors import AcclimateError

INTERRUPTED = 130


def build_app(wanted: str | None = None) -> typer.Typer:
    """Return the program. `theory` is slow to build, so it is left out if another is `wanted`."""
    app = typer.Typer(
        help="Adapt a model to data from a new domain, and find out whether that helped.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (*commands.COMMANDS, *studies.COMMANDS):
        app.command()(as_command(command))
    if wanted not in [command.__name__ for command in commands.COMMANDS]:
        from acclimate.cli import theory

        app.add_typer(theory.app, name="theory")
    return app


def _fail(message: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    """Run the command line, and end a user's mistake with a message and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows takes only its code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with plain_warnings():
            build_app(*sys.argv[1:2])(prog_name="acclimate")
    except AcclimateError as error:
        _fail(str(error))
    except MemoryError:
        _fail("Ran out of memory. Try a smaller input, or a lower --image-size.")
    except ImportError as error:
        if "failed to map segment" not in str(error):
            raise
        _fail("There is too little memory to load PyTorch. Raise the limit set by ulimit -v.")
    except OSError as error:
        _fail(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
    except SystemExit as ending:
        if ending.code == INTERRUPTED:
            print("\nInterrupted. Repeat the command to continue from here.", file=sys.stderr)
        raise


def run() -> None:
    """Run the program, and leave without tearing down torch, which takes two seconds."""
    # Arrow's own allocator reserves a gigabyte at once, which counts against a memory limit.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Idle OpenBLAS threads spin for 2^26 cycles, and so take the cores from OpenMP's.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    # torch and its dependencies make a million objects, which the collector would scan many times.
    # A server must collect often, since each call of LightGBM leaves a reference cycle.
    if sys.argv[1:2] != ["serve"]:
        gc.set_threshold(50_000, 20, 100)
    status = 0
    try:
        main()
    except SystemExit as ending:
        status = int(ending.code or 0)
    atexit._run_exitfuncs()
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
    os._exit(status)
