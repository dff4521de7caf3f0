import re
from pathlib import Path

import pytest
from walkthrough_page import steps

ROOT = Path(__file__).parents[1]


def test_the_walkthrough_runs_as_shown(cli, capsys, tmp_path, monkeypatch):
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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_the_readme_lists_every_page():
    pages, broken = sorted((ROOT / "docs").glob("*.md")), []
    for page in [ROOT / "README.md", *pages]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            file = page.parent / path if path else page
            if not file.exists() or (anchor and anchor not in anchors(file)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert not [
        page.name for page in pages if f"(docs/{page.name})" not in prose(ROOT / "README.md")
    ]
