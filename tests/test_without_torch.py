"""A table never needs a network library."""

import os
import subprocess
import sys

import pandas as pd
import pytest

pytestmark = pytest.mark.slow


def test_a_tables_whole_life_loads_no_network_library_and_no_research(tables, tmp_path):
    script = """
import sys
import pandas as pd
from acclimate.cli.main import main

def command(*arguments):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as ending:
        assert not ending.code

source, target = sys.argv[1:]
command("check", source, target)
command("adapt", source, target, "--out", "run")
command("predict", "run", target, "--out", "new.csv")
command("evaluate", "run", target)
command("audit", "run", "--size", "20")
sheet = pd.read_csv("run/audit.csv")
sheet.assign(label=sheet["id"].map(pd.read_csv(target)["label"])).to_csv("done.csv", index=False)
command("audit", "run", "--labels", "done.csv")
command("update", "run", "--out", "taught")
command("update", "taught", "--out", "moved", "--target", source)
command("monitor", "moved", target)
unwanted = {"torch", "timm", "transformers", "openvino", "acclimate.research"}
print(sorted(unwanted & set(sys.modules)))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *tables],
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert printed.splitlines()[-1] == "[]"
    assert len(pd.read_csv(tmp_path / "moved/predictions.csv")) == len(pd.read_csv(tables[0]))
