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
    """Serve a page on which you label the run's target, until Ctrl-C. It prints its address.

    The page stores each label in the run, says when the labels settle whether adapting helped, and
    can update the model. With `batch`, the name of a monitored batch, it asks whether that batch
    does harm. With `port=0` a free port is used. Returns the folder of the updated run, if
    the page made one.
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

        update_run(opened, out, None, question.new_target, None)

    server.serve_until_stopped(page := server.Page(opened, question, updated), port, not no_browser)
    return page.updated.folder if page.updated else None
