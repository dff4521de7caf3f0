"""The second opinion on a user's network: acclimate's own encoder, on a sample of the target."""

from dataclasses import replace

import numpy as np

from acclimate.adapters.average import Average
from acclimate.adapters.refinement import SecondOpinion
from acclimate.compute import release_memory
from acclimate.console import warning_only_if
from acclimate.data.dataset import Dataset
from acclimate.data.items import Pool
from acclimate.modalities.base import Choices
from acclimate.modalities.reading import modality_of
from acclimate.models.feature_space import unit
from acclimate.models.formats import InputFormat
from acclimate.models.learners.source_only import fit_source_only
from acclimate.pipeline.job import Job, load_job_data
from acclimate.selection.delivery import nothing_to_adapt
from acclimate.selection.validation import diagnose_classes
from acclimate.training.recipe import build_recipe, read_draft
from acclimate.training.stage import State


def second_opinion(
    dataset: Dataset, layout: InputFormat, priors_stated: bool, choices: Choices, sample: Pool
) -> SecondOpinion | None:
    """Return what the encoder of `choices` makes of the sample, whose network takes `layout`."""
    if choices.backbone == "none":
        return None
    assert dataset.target and sample.originals
    target = sample.originals.stores[0].select(sample.originals.row_of)
    dataset = replace(dataset, target=target).without_unread(layout.columns_read)
    recipe = build_recipe(read_draft("frozen") | choices.model_dump(exclude_none=True))
    with warning_only_if(lambda message: "descriptions" in message):  # The rest were said before.
        # Converting it would double the memory, for a pass over a mere sample.
        data, model = load_job_data(Job(dataset), recipe, may_convert=False)
    assert data.target
    features = model.encoder.embed(data.target.pool, "Embedding the target")
    second, vectors = SecondOpinion(features), model.encoder.vectors_of(model.classes)
    if dataset.sources:
        fit = fit_source_only(replace(State(model, data.domains).features(0, 0), target=features))
        obstacle = nothing_to_adapt(replace(diagnose_classes(fit), priors_stated=priors_stated))
        second = replace(second, by_source=Average().preview(fit.data, fit.head), obstacle=obstacle)
    if vectors is not None:
        reads_words = vectors.any(0)
        cosines = unit(features[:, reads_words]) @ unit(vectors[:, reads_words]).T
        scale = modality_of(dataset.kind).planner.traits(recipe).name_scale
        second = replace(second, by_names=np.asarray(scale * cosines))
    del model
    release_memory()
    return second
