"""The next steps that a run suggests."""

from acclimate.report.steps import using_steps
from acclimate.store.run import Run


def test_a_target_that_cannot_be_looked_up_counts_as_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "record", lambda _: {"target": "long" * 100})
    assert using_steps(Run(tmp_path))[0].command.endswith("predict --help")
