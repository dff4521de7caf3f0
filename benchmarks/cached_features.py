"""A pair's features, embedded once as `adapt` embeds them, and the pipeline run on those."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
from draws import files_in, kept_in_draw, labels_of

from acclimate.data.domains import Domains, Labelled, class_numbers, training_order
from acclimate.data.items import Pool
from acclimate.modalities.reading import read_dataset
from acclimate.models.formats import InputFormat
from acclimate.models.learners.base import FeatureSet
from acclimate.models.model import Identity, Model
from acclimate.models.view_embedding import embed_views
from acclimate.pipeline.fit import fit
from acclimate.pipeline.job import Job, resolve
from acclimate.pipeline.results import summarise
from acclimate.pipeline.update import ON_FEATURES
from acclimate.store.features import LoadedRun, Sample, StoredFeatures
from acclimate.store.summary import Counts
from acclimate.training.recipe import build_recipe
from acclimate.training.stage import State


@dataclass(frozen=True)
class Features:
    data: FeatureSet
    layout: InputFormat
    truth: np.ndarray
    """The target's labels, which only scoring reads."""
    positions: np.ndarray
    """Of the target's items, in its input."""

    @classmethod
    def embedded(cls, case, backbone):
        overrides = {"backbone": backbone} if backbone else {}
        job = Job(read_dataset(case.source, case.target), "frozen", overrides)
        _, _, loaded, model = resolve(job)
        domains, positions = loaded.domains, training_order(loaded.target.pool)
        if case.target.is_dir():
            places = {file: place for place, file in enumerate(files_in(case.target))}
            positions = np.array([places[case.target / one] for one in loaded.target.ids])[
                positions
            ]
        views = embed_views(model.encoder, domains.target, domains.source.pool)
        data = replace(State(model, domains).features(0), views=views)
        truth = class_numbers(labels_of(case.target).astype(str), model.classes)[positions]
        return cls(data, model.layout, truth, positions)

    @classmethod
    def of(cls, case, folder, backbone=None):
        """`case` is the pair's first, which has the whole target."""
        path = folder / case.suite / f"{case.pair}.pickle"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps(cls.embedded(case, backbone)))
        return pickle.loads(path.read_bytes())

    def with_target(self, kept):
        data = replace(self.data, target=self.data.target[kept])
        return replace(self, data=data, truth=self.truth[kept], positions=self.positions[kept])

    def drawn(self, case, draw):
        kept = kept_in_draw(labels_of(case.target), case.pair, draw)
        return self.with_target(np.isin(self.positions, kept))

    def without_shift(self, case):
        """One half of the source, and as the target an uneven draw from the other."""
        order = np.random.default_rng(0).permutation(len(self.data.labels))
        rest, held = order[::2], order[1::2]
        held = held[kept_in_draw(self.data.labels[held], case.pair, 1)]
        data = replace(self.data.with_source(rest), target=self.data.source[held])
        return replace(self, data=data, truth=self.data.labels[held], positions=held)

    def domains(self, stated_shares=None):
        data = self.data
        keys = np.arange(len(data.labels)) if data.copies is None else data.copies
        source = Labelled(Pool.of(data.source, keys), data.labels, data.sample_domain)
        target = Pool.of(data.target, np.arange(len(data.target)))
        return Domains(
            data.task.classes, source, source.select(np.arange(0)), target, stated_shares
        )

    def outcome(self, stated_shares=None):
        """Run all that `adapt` does between embedding and writing."""
        data, domains = self.data, self.domains(stated_shares)
        encoder = Identity(self.layout, data.source.shape[1], data.columns)
        encoder.is_unlearnt = data.unlearnt
        if data.class_vectors is not None:
            encoder.class_vectors = dict(zip(data.task.classes, data.class_vectors, strict=True))
        recipe = build_recipe(ON_FEATURES | {"name": "frozen"})
        return fit(recipe, Model.unfitted(encoder, data.task), domains, views=data.views)

    def run(self):
        """Return the run that `adapt` would write, in memory."""
        data, outcome = self.data, self.outcome()
        models = {"baseline": outcome.baseline, "adapted": outcome.adapted}
        counts = Counts(source=len(data.source), target=len(data.target))
        about = {"counts": counts, "skipped": {}, "versions": {}, "seconds": 0}
        summary = summarise(outcome, self.domains(), {role: role for role in models}, **about)
        source, target = (
            Sample(dict.fromkeys(models, rows), rows[:0]) for rows in (data.source, data.target)
        )
        known = source, data.labels, data.sample_domain, outcome.held_out
        stored = StoredFeatures(*known, target, np.arange(len(data.target)))
        return LoadedRun(models, stored, summary, {})
