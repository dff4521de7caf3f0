"""What the user asked of the server, in a form that its other processes can be given."""

import os
from pathlib import Path
from typing import Self

from acclimate.predicting.operating_point import OperatingPoint
from acclimate.predicting.predictor import Predictor
from acclimate.predicting.requests import Endpoint
from acclimate.runs.run import Run, Which
from acclimate.runtime.settings import Settings

VARIABLE = "_ACCLIMATE_SERVING"
MEGABYTE = 1_000_000


class Watch(Settings):
    every: int
    """Items in a batch."""
    folder: Path
    most_bytes: int
    """Half is for the inputs that wait, and half for the batches that were monitored."""
    estimator_columns: tuple[str, ...] = ()
    """Left out of acclimate's model, but stored because the user's estimator needs them."""


class Options(Settings):
    run: Path
    model: Which
    point: OperatingPoint
    """Resolved once, so that a worker which starts after an audit answers like the others."""
    probabilities: bool
    most_body_bytes: int
    watch: Watch | None

    def endpoint(self) -> Endpoint:
        return Endpoint(
            Predictor.of_run(Run(self.run), self.model).at(self.point), self.probabilities
        )

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: self.model_dump_json()}

    @classmethod
    def of_environment(cls) -> Self:
        return cls.model_validate_json(os.environ[VARIABLE])
