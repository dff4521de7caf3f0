"""The earlier place of `Outcome`, until its callers have followed."""

from acclimate.pipeline.trial import Outcome as Outcome
