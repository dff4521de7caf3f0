"""Trying the model on a sound request, to tell its own faults from those of a client."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import pandas as pd

from acclimate.errors import AcclimateError
from acclimate.predicting.requests import Endpoint, Sent
from acclimate.runs.run import Run
from acclimate.runtime.progress import warning_only_if
from acclimate.saved.inputs import read_target

TARGET_ROWS = 20
CODE_FAULTS = (AttributeError, ImportError, NameError, MemoryError, OSError)
"""No value in a request causes these, and their messages quote none."""


def is_code_fault(error: BaseException | None) -> bool:
    """Return whether `error` lies in the code. pandas raises AttributeError for a lost column."""
    is_about_data = isinstance(getattr(error, "obj", None), pd.DataFrame | pd.Series)
    return isinstance(error, CODE_FAULTS) and not is_about_data


def _target_rows(run: Run, columns: list[str]) -> pd.DataFrame | None:
    """Return a few rows of the run's target, if it is still there and has all of `columns`."""
    with suppress(AcclimateError), warning_only_if(lambda _: False):
        if isinstance((items := read_target(run)).content, pd.DataFrame):
            parts = [part for part in (items.content, items.margins.aside) if part is not None]
            rows = pd.concat([part[:TARGET_ROWS].reset_index(drop=True) for part in parts], axis=1)
            return rows if set(columns) <= set(rows.columns) else None
    return None


def _changed_libraries(run: Run) -> list[str]:
    changes = []
    for name, then in run.summary().versions.items():
        with suppress(PackageNotFoundError):
            if name not in ("python", "acclimate") and (now := version(name)) != then:
                changes.append(f"{name} {then} (now {now})")
    return changes


def trial_request(run: Run, endpoint: Endpoint) -> Sent | None:
    """Return a request that the model answers, or raise if the model is broken.

    The user's estimator may rightly refuse a made-up row, so it also gets real ones. Without any
    of those the result may be None, which says that nothing is known.
    """
    try:
        endpoint.answer(example := endpoint.accepted(endpoint.example))
        return example
    except Exception as error:  # A library of another version may raise anything.
        failure = error
    changes, own = _changed_libraries(run), endpoint.predictor.model.encoder.own
    if own and own.usage.form:
        if (rows := _target_rows(run, list(own.usage.form.columns))) is not None:
            try:
                endpoint.answer(rows)
                return rows
            except Exception as error:
                failure = error
        elif not (changes or is_code_fault(failure.__cause__)):
            return None
    cause = failure.__cause__ or failure
    remedy = "Restore the libraries and any code of your own that the run was made with"
    if changes:
        remedy = f"The run was made with {', '.join(changes)}. Install what it was made with"
    raise AcclimateError(
        f"The model in {run.folder} cannot answer, so the server was not started. It fails with "
        f"{type(cause).__name__}: {str(cause).rstrip('.')}. {remedy}, or train the model again."
    ) from failure
