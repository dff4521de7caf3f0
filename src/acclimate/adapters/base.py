"""`Adapter`: a way to adapt on fixed features, and the reasons not to try one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from acclimate.models.heads import Head
from acclimate.models.learners.base import FeatureSet

MOST_OVERLAP = 0.09
"""The largest `class_overlap` at which the average is tried. Where classes overlap more, new class
priors look like a move of the features, and similar items need not share a class. Only correcting
the priors is safe then."""
NEGLIGIBLE = 0.01
"""A loss of accuracy, or a share of changed predictions, that is too small to matter."""
ONLY_PRIORS = "only the class shares seem to have changed, and adjusting for that would gain little"


@dataclass(frozen=True)
class Diagnosis:
    """How the target differs from the source, as far as can be measured without its labels."""

    target_items: int
    is_shifted: bool
    overlap: float = 0
    """How much the classes overlap: see `class_overlap`. It is left at 0 for a frozen encoder,
    because another camera or sensor moves all classes together, which harms overlapping ones the
    most."""
    priors_stated: bool = False
    can_validate: bool = True
    explained_by_priors: float = 0
    """The share of the shift, from 0 to 1, that a change of class priors explains."""
    changed_by_priors: float = 0
    """The share of the predictions that change when the class priors are corrected."""
    doubt: float = 0
    """For regression: how far the shift could move predictions, in label standard deviations."""
    scaled_spread: float = 1
    """For regression: the spread of the predictions for the rescaled target, over the source's."""


class Adapter(ABC):
    description: str
    """Completes "the model adapted by ..."."""

    def suits(self, data: FeatureSet) -> bool:
        """Return whether it is a candidate at all for this kind of features."""
        return True

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        """Return why not to try it, as the end of "you get the source-only model because ...".

        By default no diagnosis makes it safe, so it is used only if it wins on held-out groups.
        """
        return "adapting was not clearly better in tests on the source's held-out groups"

    @abstractmethod
    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        """Return a head that predicts each item independently, so it suits later items too."""

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        """Return its predictions for the target. A subclass may do that without fitting a head."""
        return data.predict(self.fit(data, source_only), data.target)
