"""Install a wheel, and the last commit by its git URL, and run the tutorial with each.

Then export a user's pipeline for MLflow, and predict with nothing but the export's requirements.
Each gets a fresh environment outside the checkout, with only the extras that the page names.
It needs uv, git and a package index, so pytest leaves it alone: run `make test-install`.

With --bare it only checks the environment that runs it, for `make test-bare`.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "acclimate[demo,serve]"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
FOR_NETWORKS = {"torch", "torchvision", "timm", "tokenizers", "huggingface-hub", "onnxscript"}
MOST_MEGABYTES = 700

CLEANING = "import numpy\n\ndef halved(X):\n    return numpy.divide(X, 2)\n"
EXPORT = """
import acclimate, cleaning
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline
from sklearn.datasets import load_wine
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBClassifier

X, y = load_wine(return_X_y=True, as_frame=True)
mine = make_pipeline(FunctionTransformer(cleaning.halved), SMOTE(), XGBClassifier()).fit(X, y)
acclimate.adapt(X.assign(label=y), estimator=mine).export("../model", format="mlflow")
X.assign(label=mine.predict(X)).to_csv("../expected.csv", index=False)
"""
PREDICT = """
import importlib.util, mlflow, pandas

assert not any(map(importlib.util.find_spec, ["acclimate", "cleaning", "torch"]))
rows = pandas.read_csv("expected.csv")
answers = mlflow.pyfunc.load_model("model").predict(rows.drop(columns="label"))
assert list(answers["label"].astype(int)) == list(rows["label"])
"""


def run(*command, folder, **variables):
    result = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT | variables, capture_output=True, encoding="utf-8"
    )
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def uv(*arguments, folder):
    run(sys.executable, "-m", "uv", *arguments, folder=folder)


def programs_of(folder):
    return folder / "venv" / ("Scripts" if os.name == "nt" else "bin")


def follow_tutorial(url, folder):
    from manual_pages import steps  # A bare environment has no pytest.

    print(f"{PACKAGE} @ {url}", flush=True)
    folder.mkdir()
    programs = programs_of(folder)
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


def predict_with_mlflow(exporter, folder):
    """`exporter` is a Python that has acclimate, MLflow and the pipeline's libraries."""
    print("An MLflow export, with its own requirements", flush=True)
    (project := folder / "project").mkdir(parents=True)
    (project / "cleaning.py").write_text(CLEANING)
    variables = {"ACCLIMATE_TRUSTED_MODULES": "cleaning", "MLFLOW_DISABLE_TELEMETRY": "true"}
    run(exporter, "-c", EXPORT, folder=project, ACCLIMATE_CACHE=str(folder / "cache"), **variables)
    uv("venv", "--python", sys.executable, "venv", folder=folder)
    uv("pip", "install", "--python", "venv", "-r", "model/requirements.txt", folder=folder)
    run(programs_of(folder) / "python", "-c", PREDICT, folder=folder, **variables)
    print("  ok", flush=True)


def check_bare():
    """The size is that of the packages' own files, without pip and without cached bytecode."""
    sizes = {
        one.name.lower().replace("_", "-"): sum(file.size or 0 for file in one.files)
        for one in importlib.metadata.distributions()
        if one.name not in ("pip", "setuptools")
    }
    megabytes = sum(sizes.values()) / 1e6
    print(f"A bare install has {len(sizes)} packages, in {megabytes:.0f} MB.")
    assert not FOR_NETWORKS & set(sizes), FOR_NETWORKS & set(sizes)
    assert megabytes < MOST_MEGABYTES


if __name__ == "__main__" and sys.argv[1:] == ["--bare"]:
    check_bare()
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="acclimate-") as name:
        scratch = Path(name)
        uv("build", "--out-dir", scratch, folder=ROOT)  # The wheel is built from the sdist.
        follow_tutorial(wheel := next(scratch.glob("*.whl")).as_uri(), scratch / "wheel")
        xgboost = "xgboost" if sys.platform == "darwin" else "xgboost-cpu"
        more = f"acclimate[mlflow] @ {wheel}", "imbalanced-learn", xgboost
        uv("pip", "install", "--python", "venv", *more, folder=scratch / "wheel")
        predict_with_mlflow(programs_of(scratch / "wheel") / "python", scratch / "mlflow")
        commit = run("git", "rev-parse", "HEAD", folder=ROOT).strip()
        follow_tutorial(f"git+{ROOT.as_uri()}@{commit}", scratch / "git")
