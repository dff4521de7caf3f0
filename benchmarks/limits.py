"""How soon inputs far past the stated limits are refused, under a 2 GB memory cap."""

import argparse
import math
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from saved import Table, save

CAP = 2 * 10**9


def write(count, seconds):
    table = Table("Refusals", ["Inputs refused", "Seconds, at most"], [[count, seconds]])
    save("limits", [table])


def write_inputs(root):
    for name in ("a", "b"):
        (root / "900 megapixels" / name).mkdir(parents=True)
        Image.new("1", (30_000, 30_000)).save(root / "900 megapixels" / name / "huge.png")
    blank = np.zeros((2, 30_000, 30_000), np.uint8)
    np.savez_compressed(root / "900 megapixels.npz", images=blank, labels=[0, 1])
    np.savez_compressed(root / "900 million columns.npz", features=blank.reshape(2, -1))
    wide = ",".join(f"x{number}" for number in range(10**6))
    (root / "a million columns.csv").write_text(f"{wide},label\n" + f"{'1,' * 10**6}a\n" * 20)
    pd.DataFrame(np.zeros((2, 50_000))).add_prefix("x").to_parquet(root / "50,000 columns.parquet")
    many = pd.DataFrame({"x": 0.5, "label": [f"class {n}" for n in range(300_000)]})
    many.to_csv(root / "300,000 classes.csv", index=False)


def cap_memory():
    # Not RLIMIT_AS, which also counts the gigabytes of libraries that torch maps.
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))


def seconds_to_refuse(path):
    command = [sys.executable, "-m", "acclimate", "adapt", path, path, "--out", f"{path}.run"]
    began = time.monotonic()
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap_memory)
    assert result.returncode == 2 and "over the limit" in result.stderr, result.stderr
    return time.monotonic() - began


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        seconds = [seconds_to_refuse(path) for path in sorted(Path(scratch).iterdir())]
    write(len(seconds), math.ceil(max(seconds)))


if __name__ == "__main__":
    main()
