import re
from pathlib import Path

import pytest
from tutorial_page import steps

ROOT = Path(__file__).parents[1]


def test_the_tutorial_runs_as_shown(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in steps():
        if step.arguments:
            output = cli(*step.arguments, ok=True).out
        else:
            exec(step.code, {})
            output = capsys.readouterr().out
        step.check(output)
    commands = {step.arguments[0] for step in steps() if step.arguments}
    assert commands >= {"check", "adapt", "audit", "update", "monitor", "export"}

    # The last step scores the three models on every answer.
    shown, found = (list(map(float, re.findall(r"([\d.]+)%", x))) for x in (step.shown, output))
    assert len(found) == 3 and found == sorted(found)
    assert found == pytest.approx(shown, abs=5)


def test_the_demo_files_overwrite_nothing(cli, tmp_path):
    (tmp_path / "june.csv").write_text("mine")
    cli("demo", "--files", tmp_path).refused("june.csv already exists")
    cli("demo", "--files", tmp_path / "new", "--out", tmp_path / "run").refused("--out")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_links_outside_the_site_resolve():
    """`make site` checks those within it."""
    for page in [*ROOT.glob("*.md"), *ROOT.glob("benchmarks/*.md")]:
        for path in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / path).exists(), f"{page.name} links to {path}"
