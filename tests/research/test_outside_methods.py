"""A method that is kept outside the package, as the guide writes it."""

import json
import re
import shlex
import shutil
import sys
from functools import partial

import numpy as np
import processes
import pytest
import torch
from manual_pages import DOCS, run_example, steps
from samples import TINY, blob_tables, flags, shape_images

import acclimate
from acclimate import AcclimateError
from acclimate.methods import Method, check_method
from acclimate.training import launch, outside

pytestmark = pytest.mark.slow
GUIDE = "guides/research.md"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The guide's module, in the current folder, which is not on the command's path."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])
    monkeypatch.setattr(outside, "_ADMITTED", {})
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("acclimate.research.compare._save_figures", lambda *_: None)
    (tmp_path / "my_methods.py").write_text(steps(GUIDE)[0].code)
    yield tmp_path / "my_methods.py"
    sys.modules.pop("my_methods", None)


def test_the_guide_runs_as_written_on_fewer_items_and_steps(module, cli, tmp_path, monkeypatch):
    assert len(module.read_text().splitlines()) < 40
    run_example(GUIDE, tmp_path, "mnist_data")
    for file in tmp_path.glob("*.npz"):
        np.savez(file, **{name: rows[::25] for name, rows in np.load(file).items()})
    text = (DOCS / GUIDE).read_text().replace("\\\n", "")
    compare, *reuse = (shlex.split(x) for x in re.findall(r"^acclimate (.*)", text, re.M))
    output = cli(*compare, *flags(TINY), "--seeds", 1, ok=True).out
    assert "MMD over stoc" in output
    assert "mmd" in (tmp_path / "study/runs/MMD/seed-0/metrics.jsonl").read_text()
    for command in reuse:
        cli(*command, *flags(TINY), ok=True)

    real = acclimate.compare
    shortened = {"overrides": TINY, "seeds": 1}
    monkeypatch.setattr(acclimate, "compare", lambda *a, **k: real(*a, **k | shortened), False)
    names = run_example(GUIDE, tmp_path, "gentle")
    assert names["results"]["recipe"].tolist() == ["ERM", "MMD", "gentle MMD"]
    assert run_example(GUIDE, tmp_path, "DANN.of")["encoder"].weight.grad.any()


def check_with_forked_workers(method):
    """Forked workers do not import torch again. Call this only in a process of its own."""
    launch.start_processes = partial(launch.start_processes, start_method="fork")
    check_method(method)


def test_the_guides_method_keeps_the_contract_and_needs_its_gather(module, tmp_path):
    sys.path.append(str(tmp_path))
    run_example(GUIDE, tmp_path, "check_method", __name__="__main__")
    local = module.read_text().replace("gather(source), gather(target)", "source, target")
    (tmp_path / "local_methods.py").write_text(local)
    with processes.started(tmp_path / "log", check_with_forked_workers, "local_methods:MMD") as one:
        assert processes.status(one) == 1
    assert re.search("^AssertionError: .*Use gather", (tmp_path / "log").read_text(), re.M)


class Plain(Method):
    def forward(self, batch):
        logits = self.model.head(self.embed_both(batch)[0])
        return torch.nn.functional.cross_entropy(logits, batch.labels), {}


def test_the_contract_finds_idle_weights_and_unsaved_state():
    class Idle(Plain):
        def setup(self):
            self.spare = torch.nn.Linear(2, 2)

    class Counting(Plain):
        calls = 0

        def forward(self, batch):
            self.calls += 1
            return super().forward(batch)[0] * self.calls, {}

    check_method(Plain, *blob_tables(), devices=1)
    with pytest.raises(AssertionError, match=r"spare\.weight"):
        check_method(Idle, devices=1)
    with pytest.raises(AssertionError, match="Keep all state in buffers"):
        check_method(Counting, devices=1)


def test_a_stored_run_never_imports_it_and_an_edit_is_noticed(module, cli, folders, tmp_path):
    (tmp_path / "mine.toml").write_text('[[stages]]\nmethod = "my_methods:MMD"\nweight = 0.5\n')
    command = "adapt", *folders, "--recipe", "mine.toml", *flags(TINY), "--out", "run"
    cli(*command, ok=True)
    assert "already holds this run" in cli(*command, ok=True).err
    module.write_text(module.read_text().replace("- 2 *", "- 2.5 *"))
    assert "already holds this run" in cli(*command, ok=True).err  # The old code is still loaded.
    del sys.modules["my_methods"]
    cli(*command).refused("the method's code")

    del sys.modules["my_methods"]
    outside._ADMITTED.clear()
    cli("evaluate", "run", folders[1], ok=True)
    cli("monitor", "run", folders[1], ok=True)
    cli("audit", "run", ok=True)
    cli("update", "run", "--target", folders[0], "--out", "updated", ok=True)
    cli("transfer", "run", folders[0], "--out", "transferred", ok=True)
    assert "my_methods" not in sys.modules

    # Nor does resuming import what the folder's own files name.
    cli("adapt", *folders, "--recipe", "dann", *flags(TINY), "--out", "other", ok=True)
    record = tmp_path / "other/run.json"
    record.write_text(record.read_text().replace('"method": "dann"', '"method": "my_methods:MMD"'))
    (tmp_path / "other/summary.json").unlink()
    cli("adapt", *folders, "--recipe", "dann", *flags(TINY), "--out", "other").refused("no code")
    assert "my_methods" not in sys.modules


NOTEBOOK = """
import torch
from acclimate.methods import BothDomains, Method
SCALES = {"penalty": 2}
def penalty():
    return sum(1 * one for one in SCALES.values())
class Base(Method):
    @torch.no_grad()
    def extra(self):
        return 3 * penalty()
class M(Base):
    class Config(BothDomains):
        weight: float = 4
    def forward(self, batch):
        zero = 0 * self.model(batch.views["labelled"][0]).sum()
        return zero + self.config.weight * self.extra(), {"count": (batch.labels > 0).sum(), "x": 5}
"""


def test_classes_of_one_name_never_pass_for_each_other(module, tmp_path):
    def defined(old="", new=""):
        exec(NOTEBOOK.replace(old, new), names := {"__name__": "__main__"})
        return names["M"]

    def losses(**recipes):
        keys = {"steps": 2, "depth": 1}
        source, target = blob_tables()
        acclimate.compare(source, target, target, "study", recipes=recipes, overrides=keys, seeds=1)
        logs = (tmp_path / f"study/runs/{name}/seed-0/metrics.jsonl" for name in recipes)
        return [json.loads(log.read_text().splitlines()[-1])["loss"] for log in logs]

    edits = {
        "a": (),
        "b": (": 2", ": 1"),
        "c": ("1 *", "2 *"),
        "d": ("3 *", "1 *"),
        "e": ("= 4", "= 1"),
    }
    assert losses(**{name: defined(*edit) for name, edit in edits.items()}) == [24, 12, 48, 8, 6]
    assert losses(a=defined()) == [24]
    with pytest.raises(AcclimateError, match="other settings"):
        losses(a=defined("= 4", "= 5"))
    shutil.rmtree(tmp_path / "study/runs/a")
    assert losses(a=defined("= 4", "= 5")) == [30]
    with pytest.raises(AcclimateError, match=r"must return \(loss, dict"):
        losses(f=defined(', {"count"', " #"))
    with pytest.raises(AcclimateError, match="must subclass"):
        losses(g=defined("Config(BothDomains)", "Config"))


def test_two_modules_of_one_name_are_refused(module, tmp_path):
    (tmp_path / "other").mkdir()
    shutil.copy(module, tmp_path / "other")
    (tmp_path / "other/mine.toml").write_text('[[stages]]\nmethod = "my_methods:MMD"')
    with pytest.raises(AcclimateError, match="Rename one"):
        acclimate.compare(*blob_tables(), None, "study", recipes="my_methods:MMD,other/mine.toml")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("gone:MMD", "No module named 'gone'"),
        ("my_methods:Other", "no attribute 'Other'"),
        ("my_methods:mmd", "not a subclass of acclimate.methods.Method"),
        (dict, "not a subclass"),
        (3, "A recipe is a name"),
        ({"stages": "erm"}, r"\[\[stages\]\]"),
        ({"stages": [{"method": "my_methods:MMD", "wieght": 1}]}, "Did you mean 'weight'"),
    ],
)
def test_a_mistake_is_named(recipe, message, module):
    with pytest.raises(AcclimateError, match=message):
        acclimate.adapt(shape_images(18), shape_images(12, 1)[0], recipe=recipe)
