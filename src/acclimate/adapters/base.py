"""`Adapter`: a way to adapt on fixed features, and the reasons not to try one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from acclimate.models.heads import Head
from acclimate.models.learners.base import FeatureSet

MOST_OVERLAP = 0.09
"""Where classes overlap, a change in their priors and a displacement look the same, and look-alike
items need not share a class. Only a correction that the priors alone explain is then safe."""
NEGLIGIBLE = 0.01
"""Of a loss of accuracy, or a share of the predictions."""
ONLY_PRIORS = "only the class shares seem to have changed, and correcting that would not pay"


@dataclass(frozen=True)
class Diagnosis:
    """How the target differs from the source, as far as can be told without its labels."""

    target_items: int
    is_shifted: bool
    overlap: float = 0
    """Of the classes: see `class_overlap`. It is left at 0 for a frozen encoder, because another
    camera or sensor moves all the classes together, which harms overlapping ones the most."""
    priors_stated: bool = False
    can_validate: bool = True
    explained_by_priors: float = 0
    """The part of the shift that other class priors account for."""
    changed_by_priors: float = 0
    """The share of predictions that correcting for those changes."""
    doubt: float = 0
    """For a number: how far the shift could mislead the model, in deviations of the label."""
    scaled_spread: float = 1
    """That of the predicted numbers with the target in the source's units, over the source's."""


class Adapter(ABC):
    description: str
    """Completes "the model adapted by ..."."""

    def suits(self, data: FeatureSet) -> bool:
        """Return whether it is a candidate at all for this kind of features."""
        return True

    def obstacle(self, diagnosis: Diagnosis) -> str | None:
        """Return why not to try it, to complete "you get the source-only model because ...".

        By default no diagnosis makes it safe, and only a win on held-out groups can vouch for it.
        """
        return "adapting did not clearly win on the source's held-out groups"

    @abstractmethod
    def fit(self, data: FeatureSet, source_only: Head) -> Head:
        """Return a head that answers for each item by itself, and so serves later items too."""

    def preview(self, data: FeatureSet, source_only: Head) -> np.ndarray:
        """Return its predictions for the target, by a shorter way if it has one."""
        return data.predict(self.fit(data, source_only), data.target)
