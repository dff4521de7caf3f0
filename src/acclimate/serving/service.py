"""What one worker does with a request, apart from HTTP."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from acclimate.data.margins import set_aside
from acclimate.errors import AcclimateError
from acclimate.predicting.requests import Endpoint, Sent, as_records
from acclimate.runs.run import Run
from acclimate.runtime.progress import say, warn
from acclimate.serving.batches import form_of
from acclimate.serving.columns import StoredColumns
from acclimate.serving.inbox import Inbox
from acclimate.serving.log import RequestLog
from acclimate.serving.metrics import Metrics
from acclimate.serving.options import Options
from acclimate.serving.protocol import Body, as_json
from acclimate.serving.trial import is_code_fault, trial_request
from acclimate.serving.watcher import Progress


class ModelFault(Exception):
    """The model failed, and the request is not to blame."""


class Service:
    def __init__(self, options: Options, endpoint: Endpoint) -> None:
        self._watch = watch = options.watch
        self._inbox = watch and Inbox(watch)
        self._stored = StoredColumns(endpoint, watch.estimator_columns if watch else ())
        self._keeping_problem: str | None = None
        self._endpoint, classes = endpoint, endpoint.predictor.model.classes
        self.metrics = Metrics(classes, self.status)
        self.log = RequestLog([*endpoint.example.columns, *classes])
        self._trial = trial_request(Run(options.run), endpoint)  # It also warms the model up.
        self.is_broken = False

    def try_model(self) -> bool:
        """Return whether the model still answers the request that it answered at the start."""
        try:
            if self._trial is not None:
                self._endpoint.answer(self._trial)
            self.is_broken = False
        except Exception:
            self.is_broken = True
        return not self.is_broken

    def _predicted(self, sent: Sent) -> tuple[pd.DataFrame, list[str]]:
        try:
            return self._endpoint.answer(sent)
        except Exception as error:
            is_refusal = isinstance(error, AcclimateError) and not is_code_fault(error.__cause__)
            if self.try_model() and is_refusal:
                raise
            raise ModelFault from error.__cause__ or error

    def answer(self, body: Body) -> bytes:
        reading = self._endpoint.reading
        sent = self._endpoint.accepted(decoded := body.decoded(reading.id_column))
        table, warnings = self._predicted(sent)
        is_table = isinstance(decoded, pd.DataFrame)
        if is_table and isinstance(sent, list) and not reading.has_rows_of_steps:
            # Files or arrays came in a column, and were taken from it without their ids.
            margins = replace(set_aside(decoded, reading)[1], index=decoded.index)
            table = margins.restored(table, np.arange(len(table)))
        predictions = as_records(table)
        self.metrics.count_predictions(predictions)
        if self._inbox:
            stored = self._stored.of(sent) if isinstance(sent, pd.DataFrame) else sent
            has_columns = is_table or isinstance(sent, pd.DataFrame)
            self._keep(Body.of_sent(stored) if has_columns else body, form_of(sent), len(table))
        answer: dict[str, Any] = {"predictions": predictions}
        if warnings:
            answer["warnings"] = warnings
            self.metrics.warnings.inc(len(warnings))
        for message in warnings:
            self.log.warning(message)
        return as_json(answer).encode()

    def _keep(self, body: Body, form: str, items: int) -> None:
        assert self._inbox
        try:
            self._inbox.add(body, form, items)
        except AcclimateError as error:
            self.metrics.not_kept.inc(items)
            if self._keeping_problem is None:
                warn(
                    f"{error} Serving goes on, but inputs are not kept or monitored. Make room, "
                    "raise --keep-mb, or name another folder with --keep-in."
                )
            self._keeping_problem = str(error)
        else:
            if self._keeping_problem:
                say("Inputs are being kept again.")
            self._keeping_problem = None

    def status(self) -> dict[str, Any]:
        """The last batch's result as `monitor --json` gives it, and the state of the watch."""
        if not (self._watch and self._inbox):
            return {"status": None, "monitoring": None}
        progress, problem = Progress.read(self._watch), self._keeping_problem
        try:
            waiting = self._inbox.waiting()
        except AcclimateError as error:
            waiting, problem = 0, str(error)
        state = {
            "every": self._watch.every,
            "waiting": waiting,
            "batches": progress.batches,
            "skipped": progress.skipped,
            "last_batch": progress.last_batch,
            "problem": problem or progress.problem,
        }
        return {"status": None, **progress.result, "monitoring": state}
