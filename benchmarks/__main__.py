"""acclimate's benchmarks: list them, get their data, and run one or all."""

import argparse
import ast
import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
FIRST = ("whole_command", "adapting")
"""Later ones read what these leave."""
NEEDS_A_GPU = ("gpu",)


def scripts():
    """Each benchmark's name, and the first line of its docstring. The other files serve them."""
    found = {file.stem: file.read_text("utf-8") for file in sorted(FOLDER.glob("[!_]*.py"))}
    return {
        name: ast.get_docstring(ast.parse(source)).partition("\n")[0]
        for name, source in found.items()
        if '__name__ == "__main__"' in source
    }


def show(_):
    for name, purpose in scripts().items():
        print(f"{name:<18} {purpose}")


def prepare(options):
    from preparing.folder import SETS, prepare_all

    if unknown := [name for name in options.sets if name not in SETS]:
        print(f"No set is called {unknown[0]}. They are: {', '.join(SETS)}.", file=sys.stderr)
        return 2
    return 0 if prepare_all(options.data, options.sets) else 1


def run(options):
    return subprocess.call([sys.executable, FOLDER / f"{options.name}.py", *options.arguments])


def run_all(options):
    """Run every benchmark that has not yet finished on this source, and return 1 if any fails."""
    source = ["git", "-C", FOLDER, "rev-parse", "--short", "HEAD:src"]
    # Benchmarks resume from their runs, so those of another source must not be found.
    out = options.out / subprocess.check_output(source, text=True).strip()
    out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in dict.fromkeys([*FIRST, *scripts()]):
        if name in NEEDS_A_GPU or (finished := out / f"{name}.finished").exists():
            continue
        script = FOLDER / f"{name}.py"
        takes_data = re.search(r"\bparser\(__doc__\)", script.read_text("utf-8"))
        print(f"Running {name}.", flush=True)
        arguments = [options.data, "--out", out] if takes_data else []
        if subprocess.call([sys.executable, script, *arguments]):
            failed.append(name)
        else:
            finished.touch()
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

    everything = commands.add_parser("all", help="run them all, going on from the last time")
    everything.add_argument("data", type=Path, help="the data folder")
    everything.add_argument("--out", type=Path, default=Path("runs"), help="where runs are kept")
    everything.set_defaults(act=run_all)

    options = arguments.parse_args()
    sys.exit(options.act(options))


if __name__ == "__main__":
    main()
