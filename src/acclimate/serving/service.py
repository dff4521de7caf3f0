"""What one worker does with a request, apart from HTTP."""

import json
from contextlib import suppress
from typing import Any

from acclimate.errors import AcclimateError
from acclimate.predicting.requests import Endpoint, as_records
from acclimate.runtime.progress import say, warn
from acclimate.serving.batches import form_of
from acclimate.serving.inbox import Inbox
from acclimate.serving.metrics import Metrics
from acclimate.serving.options import Options
from acclimate.serving.protocol import Body
from acclimate.serving.watcher import Progress


class Service:
    def __init__(self, options: Options, endpoint: Endpoint) -> None:
        self._watch = options.watch
        self._inbox = options.watch and Inbox(options.watch)
        self._keeping_problem: str | None = None
        self._endpoint = endpoint
        self.metrics = Metrics(endpoint.predictor.model.classes, self.status)
        with suppress(AcclimateError):  # So that no client waits for an import.
            endpoint.answer(endpoint.accepted(endpoint.example))

    def answer(self, body: Body) -> bytes:
        sent = self._endpoint.accepted(body.decoded())
        table, warnings = self._endpoint.answer(sent)
        predictions = as_records(table)
        self.metrics.count_predictions(predictions)
        self._keep(body, form_of(sent), len(predictions))
        answer: dict[str, Any] = {"predictions": predictions}
        if warnings:  # They quote the client's values, which stay out of the log.
            answer["warnings"] = warnings
            self.metrics.warnings.inc(len(warnings))
        return json.dumps(answer, default=str).encode()

    def _keep(self, body: Body, form: str, items: int) -> None:
        if not self._inbox:
            return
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
