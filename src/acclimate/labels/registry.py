"""Replaced by `labels.learning.learn`."""

from acclimate.labels.learning import learn


class Labelling:
    learnt = staticmethod(learn)


def labelling_of(summary: object) -> Labelling:
    return Labelling()
