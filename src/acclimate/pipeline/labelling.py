"""`acclimate label`: the page's server, joined to its question and to `update`.

The user is waiting for the first item, so whatever that does not need is imported later.
"""

import os
from pathlib import Path

from acclimate.labels import server
from acclimate.labels.live import DidAdaptingHelp, Question
from acclimate.store.run import Run


def label(
    run: str | os.PathLike[str],
    *,
    batch: str | None = None,
    port: int = 0,
    no_browser: bool = False,
) -> Path | None:
    """Serve a page on which you label the run's target, until you press Ctrl-C.

    It prints the page's address, and opens it in your browser unless you give `no_browser`. With
    `port=0`, a free port is used. The page stores each label in the run, says when there are enough
    labels to decide whether adapting helped, and has a button that updates the model.

    With `batch`, the name of a monitored batch, you label that batch instead, to find out whether
    the model does worse on it.

    Returns the folder of the updated run, or None if you did not update the model.
    """
    opened = Run(Path(run))
    opened.summary()  # Refuses a folder that is no finished run.
    question: Question
    if batch is None:
        question = DidAdaptingHelp(opened)
    else:
        from acclimate.monitoring.live import IsThereHarm

        question = IsThereHarm(opened, batch)

    def updated(out: Run) -> None:
        from acclimate.pipeline.update import update_run

        update_run(opened, out, target=question.new_target)

    server.serve_until_stopped(page := server.Page(opened, question, updated), port, not no_browser)
    return page.updated.folder if page.updated else None
