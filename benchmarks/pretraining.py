"""A linear probe on each contrastive method's encoder, beside one on a random encoder."""

from suites import header, row

from acclimate.adapting.job import Job, resolve
from acclimate.adapting.runner import Runner
from acclimate.modalities.reading import read_dataset
from acclimate.predicting.evaluate import score
from acclimate.research.cells import split_labelled
from acclimate.research.demo import demo_data
from acclimate.runtime.progress import silenced
from acclimate.stages.logistic import LogisticConfig

labelled, rest = split_labelled(demo_data()[1], 0.02, "labels")
dataset, probe = read_dataset(labelled, rest), LogisticConfig(method="logistic")
header("Encoder", "Probe accuracy on MNIST, 100 labels")
for method in (None, "swav", "simclr", "barlow"):
    with silenced():
        overrides = {"pretrain.method": method or "swav", "steps": 400}
        recipe, _, data, model = resolve(Job(dataset, "cl", overrides))
        stages = (recipe.stages[0], probe) if method else (probe,)
        trained = Runner(recipe).run(model, stages, data.domains).model
    row(method or "random", 100 * score(trained, rest)["accuracy"])
