"""What a run has to set a threshold by: its model's predictions for the target, and any audit."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from acclimate.errors import AcclimateError
from acclimate.models.model import Model
from acclimate.predicting.prediction import predictions_of
from acclimate.runs.run import Run, Which
from acclimate.runs.summary import Role
from acclimate.runtime.progress import warning_only_if
from acclimate.runtime.wording import counted
from acclimate.saved.features import Stored
from acclimate.saved.inputs import read_target
from acclimate.saved.labels import LabelRecord
from acclimate.saved.predictions import Predicted, best_known_accuracy, usual_shares

SAME_CONFIDENCE = 1e-3


@dataclass(frozen=True)
class Audited:
    kept: np.ndarray
    """The positions of the items that the audit speaks for."""
    strata: np.ndarray
    """One for each of those."""
    drawn: np.ndarray
    """The labelled ones, as positions among them."""
    truth: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        """How many items each label stands for."""
        own = self.strata[self.drawn]
        return np.asarray(np.bincount(self.strata)[own] / np.bincount(own)[own])


class Evidence:
    """Each part is read when first needed. Without a target, held-out source items stand in."""

    def __init__(self, run: Run, which: Which, model: Model) -> None:
        self.run, self.summary, self._model = run, run.summary(), model
        self.classes, self.has_target = model.classes, self.summary.counts.target > 0
        self.called = "the run's target" if self.has_target else "the held-out source items"
        self._role: Role = self.summary.delivered if which == "delivered" else which
        self.shares = usual_shares(self.summary, self._role)

    @cached_property
    def predicted(self) -> Predicted:
        if self._role == "baseline" and self.summary.own_model:
            raise AcclimateError(
                f"The baseline's predictions in {self.run.folder} are your own model's, so there "
                "is nothing to set a threshold by for --model baseline."
            )
        if self.has_target:
            return Predicted.of_run(self.run, self.classes, self._role, self.shares)
        stored = Stored.of(self.run)
        if stored is None or not len(known := stored.held_out.probabilities):
            raise AcclimateError(
                f"{self.run.folder} has neither a target nor held-out items to set a threshold "
                "by. Adapt again, with a target."
            )
        every = np.pad(known, [(0, 0), (0, len(self.classes) - known.shape[1])])
        return Predicted.of(self.classes, every, self._model.decision, self.shares)

    def _recomputed(self) -> np.ndarray:
        """From the stored features if they give the saved predictions, or else from the target."""
        stored, saved = Stored.of(self.run), self.predicted.confidence
        if stored and len(stored.positions) == len(saved):
            again = self._model.on_features(stored.target.features[self.summary.models[self._role]])
            if np.abs(self._model.decision.confidence(again) - saved).max() < SAME_CONFIDENCE:
                return again
        try:
            with warning_only_if(lambda _: False):  # The run has given them already.
                return predictions_of(self._model, read_target(self.run)).values
        except AcclimateError as error:
            raise AcclimateError(
                f"The run did not keep every class's probability for its target. {error} Give "
                "--threshold alone, or adapt again with --metric f1 and --positive."
            ) from error

    @cached_property
    def in_full(self) -> Predicted:
        if self.predicted.probabilities is not None:
            return self.predicted
        return Predicted.of(self.classes, self._recomputed(), self._model.decision, self.shares)

    def recompute_probabilities(self) -> bool:
        """Replace the saved probabilities, which have six digits. Return whether they changed."""
        if not self.has_target or self.in_full is not self.predicted:
            return False
        with suppress(AcclimateError):  # The target is gone, so the saved ones must do.
            self.in_full = replace(self.predicted, probabilities=self._recomputed())
        return self.in_full is not self.predicted

    @property
    def probabilities(self) -> np.ndarray:
        assert self.in_full.probabilities is not None
        return self.in_full.probabilities

    @property
    def has_probabilities(self) -> bool:
        try:
            return self.in_full is not None
        except AcclimateError:
            return False

    @property
    def accuracy_before_audit(self) -> float | None:
        """An audit leaves it as it was, which a bound relies on."""
        return self.summary.estimates[self._role].accuracy if self.has_target else None

    @property
    def best_known_accuracy(self) -> float | None:
        return best_known_accuracy(self.summary, self._role) if self.has_target else None

    @cached_property
    def audit(self) -> Audited | None:
        if not self.summary.measured:
            return None
        from acclimate.labelling.plan import plan_of  # It is slow to load.

        labels = LabelRecord(self.run).target
        plan = plan_of(self.run, labels)
        return Audited(plan.positions, plan.strata, *plan.labelled(labels))

    @property
    def caveat(self) -> str:
        """What an estimate rests on."""
        if self.summary.measured:
            labels = counted(self.summary.measured.labelled, "audit label")
        elif self.summary.cross_validated:
            labels = f"{counted(self.summary.cross_validated, 'label')} that the run has learnt"
        else:
            return "That is an estimate, made without target labels, and can be far off."
        return f"That is an estimate and no bound, fitted to the accuracy on your {labels}."
