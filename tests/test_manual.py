import ast
import inspect
import json
import re
import shlex
from operator import itemgetter
from pathlib import Path

import pytest
import typer.main
from manual_pages import DOCS, steps

import acclimate
from acclimate.cli.main import build_app
from acclimate.research.demo_digits import write_files

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_tutorial_runs_as_shown(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for step in steps("tutorial.md"):
        if step.arguments:
            output = cli(*step.arguments, ok=True).out
        else:
            exec(step.code, {})
            output = capsys.readouterr().out
        step.check(output)
    commands = {step.arguments[0] for step in steps("tutorial.md") if step.arguments}
    assert commands >= {"check", "adapt", "audit", "update", "monitor", "export"}

    # The last step scores the three models on every answer.
    shown, found = (list(map(float, re.findall(r"([\d.]+)%", x))) for x in (step.shown, output))
    assert len(found) == 3 and found == sorted(found)
    assert found == pytest.approx(shown, abs=5)


def run_cell(code, names):
    """As a notebook does, which displays the value of a last expression."""
    *statements, last = ast.parse(code).body
    if not isinstance(last, ast.Expr):
        return exec(code, names)
    exec(ast.unparse(statements), names)
    return eval(ast.unparse(last), names)


@pytest.mark.slow
def test_the_notebook_runs_as_shown(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(Path("digits"))
    names, displayed = {}, []
    for step in steps("guides/python.md"):
        displayed.append(run_cell(step.code, names))
        if step.shown:
            step.check(repr(displayed[-1]))
    assert "Unsure whether adapting helped" in displayed[0]._repr_html_()


def test_the_theory_example_runs():
    (step,) = steps("explanation/theory.md")
    assert 0 < run_cell(step.code, {}).sin_theta < 0.5


def written_pages():
    for page in [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]:
        if not (text := page.read_text("utf-8")).startswith("<!--"):
            yield page.name, text


def test_every_command_shown_exists_with_its_flags():
    program, seen = typer.main.get_command(build_app()), 0
    for page, text in written_pages():
        for line in re.findall(r"(?:^\$? *|`)acclimate ([^`\n]*)", text.replace("\\\n", ""), re.M):
            if "--" not in line:
                continue  # It may be a sentence about acclimate.
            command, words = program, shlex.split(line, comments=True)
            while hasattr(command, "commands") and not words[0].startswith("-"):
                command = command.commands[words.pop(0)]
            known = {flag for one in command.params for flag in one.opts + one.secondary_opts}
            flags = {word.partition("=")[0] for word in words if word.startswith("--")}
            assert flags <= known | {"--help"}, f"{page}: acclimate {line}"
            seen += 1
    assert seen > 30


def test_every_python_call_shown_exists_with_its_keywords():
    for page, text in written_pages():
        for code in re.findall(r"```python\n(.*?)```", text, re.S):
            for call in (one for one in ast.walk(ast.parse(code)) if isinstance(one, ast.Call)):
                if found := re.fullmatch(r"acclimate\.(\w+)", ast.unparse(call.func)):
                    known = inspect.signature(getattr(acclimate, found[1])).parameters
                    assert {one.arg for one in call.keywords} <= set(known), page


def test_the_benchmarks_import_only_names_that_exist():
    """They take too long to run here, so a renamed function would otherwise go unnoticed."""
    for script in [*ROOT.glob("benchmarks/**/*.py"), *DOCS.glob("generate/*.py")]:
        for node in ast.walk(ast.parse(script.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("acclimate"):
                exec(ast.unparse(node), {})


def test_the_readmes_table_has_the_saved_figures_with_sets_left_out():
    saved = json.loads((ROOT / "benchmarks/results/adapting.json").read_text("utf-8"))
    # Of the two columns called "Worst", a dict keeps the later, which is with sets left out.
    own, _, uneven, *_ = (
        [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]
        for table in saved["tables"]
    )
    section = (ROOT / "README.md").read_text("utf-8").partition("## Results")[2]
    lines = [line.replace("*", "") for line in section.splitlines() if line.startswith("| ")]
    left_out = "acclimate, sets left out"
    of_own = itemgetter("Runs", "Source only", "Best peer", left_out, "Worst")
    of_uneven = itemgetter("Source only", left_out, "Worst")
    for line, natural, thinned in zip(lines[1:], own, uneven, strict=True):
        figures = of_own(natural) + of_uneven(thinned)
        expected = [round(float(figure), 1) for figure in figures]
        assert list(map(float, line.split("|")[2:-1])) == expected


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
