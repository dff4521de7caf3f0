"""An encoder in two parts, of which only the costly one is cached."""

from abc import ABC, abstractmethod
from functools import cached_property

from torch import Tensor, nn

from acclimate.data.domains import Domains
from acclimate.deep.tensor_files import digest


class TwoPartEncoder(nn.Module, ABC):
    """A pretrained network, then a cheap part that is fitted to each run's unlabelled items.

    Caching the whole would tie the features to one pair of domains.
    """

    costly: nn.Module | None
    costly_width: int

    @abstractmethod
    def fit(self, domains: Domains) -> None:
        """Called once on a new model. It must not read labels."""

    @abstractmethod
    def costly_settings(self) -> str:
        """All that `costly`'s output depends on, besides its weights and its inputs."""

    @cached_property
    def costly_digest(self) -> str:
        """Taken once, as the weights are large. It holds only until they are trained."""
        assert self.costly
        return digest(self.costly.state_dict(), self.costly_settings())

    @abstractmethod
    def costly_inputs(self, inputs: Tensor) -> Tensor:
        """Padded with zeros on the right, if at all."""

    @abstractmethod
    def finish(self, inputs: Tensor, costly: Tensor | None) -> Tensor:
        """The features, given `costly`'s output."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.finish(inputs, self.costly(self.costly_inputs(inputs)) if self.costly else None)
