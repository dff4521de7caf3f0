"""Install a wheel, and the last commit by its git URL, and run the tutorial with each.

Each gets a fresh environment outside the checkout, with only the extras that the page names.
It needs uv, git and a package index, so pytest leaves it alone: run `make test-install`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from manual_pages import steps

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "acclimate[demo,onnx,serve]"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, folder, **variables):
    result = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT | variables, capture_output=True, encoding="utf-8"
    )
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def uv(*arguments, folder):
    run(sys.executable, "-m", "uv", *arguments, folder=folder)


def follow_tutorial(url, folder):
    print(f"{PACKAGE} @ {url}", flush=True)
    folder.mkdir()
    programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
    uv("venv", "--python", sys.executable, "venv", folder=folder)
    uv("pip", "install", "--python", "venv", f"{PACKAGE} @ {url}", folder=folder)
    variables = {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "ACCLIMATE_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
        "PYTHONUTF8": "1",
    }
    for step in steps("tutorial.md"):
        command = ["acclimate", *step.arguments] if step.arguments else ["python", "-c", step.code]
        step.check(run(programs / command[0], *command[1:], folder=folder, **variables))
        print("  ok:", *(command if step.arguments else ["Python"]), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="acclimate-") as name:
        scratch = Path(name)
        uv("build", "--out-dir", scratch, folder=ROOT)  # The wheel is built from the sdist.
        follow_tutorial(next(scratch.glob("*.whl")).as_uri(), scratch / "wheel")
        commit = run("git", "rev-parse", "HEAD", folder=ROOT).strip()
        follow_tutorial(f"git+{ROOT.as_uri()}@{commit}", scratch / "git")
