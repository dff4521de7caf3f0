"""acclimate's benchmarks: list them, get their data, and run one or all."""

import argparse
import ast
import re
import subprocess
import sys
import time
from pathlib import Path

from saved import source, up_to_date

FOLDER = Path(__file__).parent


def scripts():
    """Each benchmark's name, and the first line of its docstring. The other files serve them."""
    found = {file.stem: file.read_text("utf-8") for file in sorted(FOLDER.glob("[!_]*.py"))}
    return {
        name: ast.get_docstring(ast.parse(source)).partition("\n")[0]
        for name, source in found.items()
        if '__name__ == "__main__"' in source
    }


def outdated():
    """The benchmarks whose result is missing or from another source. `gpu` saves none."""
    return set(scripts()) - up_to_date() - {"gpu"}


def show(_):
    old = outdated()
    for name, purpose in scripts().items():
        print(f"{name + '*' * (name in old):<18} {purpose}")
    if old:
        print("\n* It has no result that was measured on this version of src/.")


def prepare(options):
    from preparing.folder import SETS, prepare_all

    if unknown := [name for name in options.sets if name not in SETS]:
        print(f"No set is called {unknown[0]}. They are: {', '.join(SETS)}.", file=sys.stderr)
        return 2
    return 0 if prepare_all(options.data, options.sets) else 1


def run(options):
    return subprocess.call([sys.executable, FOLDER / f"{options.name}.py", *options.arguments])


def run_all(options):
    """Run every benchmark whose result is out of date, and return 1 if any fails."""
    if not (version := source()):
        print("Commit the changes in src/ first, so that results can name them.", file=sys.stderr)
        return 2
    # Benchmarks resume from their runs, so those of another source must not be found.
    out, failed = options.out / version, []
    for name in filter(outdated().__contains__, options.only or scripts()):
        script, began = FOLDER / f"{name}.py", time.monotonic()
        takes_data = re.search(r"\bparser\(__doc__\)", script.read_text("utf-8"))
        print(f"Running {name}.", flush=True)
        arguments = [options.data, "--out", out] if takes_data else []
        if subprocess.call([sys.executable, script, *arguments]):
            failed.append(name)
        print(f"{name} took {(time.monotonic() - began) / 60:.1f} minutes.", flush=True)
    if failed:
        print(f"These failed: {', '.join(failed)}. Repeat the command to retry.", file=sys.stderr)
    return int(bool(failed))


def main():
    arguments = argparse.ArgumentParser("python benchmarks", description=__doc__)
    commands = arguments.add_subparsers(required=True)
    commands.add_parser("list", help="say what each benchmark measures").set_defaults(act=show)

    preparing = commands.add_parser("prepare", help="fetch data sets, and lay them out")
    preparing.add_argument("data", type=Path, help="the data folder")
    preparing.add_argument("sets", nargs="*", help="such as wild/tables/heart; all by default")
    preparing.set_defaults(act=prepare)

    running = commands.add_parser("run", help="run one, and save its figures in results/")
    running.add_argument("name", choices=scripts(), metavar="NAME")
    running.add_argument("arguments", nargs=argparse.REMAINDER, help="its own; try --help")
    running.set_defaults(act=run)

    everything = commands.add_parser("all", help="run all whose results are out of date")
    everything.add_argument("data", type=Path, help="the data folder")
    everything.add_argument("--out", type=Path, default=Path("runs"), help="where runs are kept")
    everything.add_argument("--only", nargs="+", choices=scripts(), metavar="NAME")
    everything.set_defaults(act=run_all)

    options = arguments.parse_args()
    sys.exit(options.act(options))


if __name__ == "__main__":
    main()
