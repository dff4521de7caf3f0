"""kill -9 at random moments: does the resumed run end with the uninterrupted run's predictions?

Each trial kills one run several times, at moments drawn over what is left of its work.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from saved import Table, save

from acclimate.research.demo import demo_data

# Checkpoints come as often as they can, so that some kills land while one is being written.
PROGRAM = (
    "from acclimate import api; from acclimate.cli.main import main; "
    "from acclimate.training import loop; "
    "loop.SECONDS_BETWEEN_CHECKPOINTS, loop.CHECKPOINT_TIME_SHARE = 0, 0.3; print(flush=True); "
    "main()"
)


def write(kills, runs, identical):
    table = Table("Resumed runs", ["Kills", "Runs", "Identical"], [[kills, runs, identical]])
    save("kills", [table])


def attempt(root, out, kill_after=None):
    """Seconds from the end of the imports, or None if the process was killed."""
    data = [root / "source.npz", root / "target.npz", "--set=steps=40", "--set=width=8"]
    command = [sys.executable, "-c", PROGRAM, "adapt", *data, "--out", root / out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        began = time.monotonic()
        try:
            _, errors = process.communicate(timeout=kill_after)
        except subprocess.TimeoutExpired:
            process.kill()
            return None
    assert process.returncode == 0, errors.decode()
    return time.monotonic() - began


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--kills", type=int, default=20)
    wanted, generator = arguments.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for name, items in zip(("source", "target"), demo_data(), strict=True):
            part = items.select(np.arange(0, len(items), 7))
            np.savez(root / f"{name}.npz", images=part.content, labels=part.labels.astype(str))
        seconds, kills, same = attempt(root, "whole"), 0, []
        expected = (root / "whole/predictions.csv").read_bytes()
        while kills < wanted:
            out = f"trial{len(same)}"
            while not attempt(
                root, out, generator.uniform(0, 0.7 * seconds) if kills < wanted else None
            ):
                kills += 1
            same.append((root / out / "predictions.csv").read_bytes() == expected)
    write(kills, len(same), sum(same))
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
