"""A linear probe on each contrastive method's encoder, beside one on a random encoder."""

import argparse

from saved import Table, save

from acclimate.console import silenced
from acclimate.deploy.evaluate import score
from acclimate.modalities.reading import read_dataset
from acclimate.pipeline.job import Job, resolve
from acclimate.research.demo import demo_data
from acclimate.research.experiment import split_labelled
from acclimate.training.recipe import Runner
from acclimate.training.solved_stages import LogisticConfig

STEPS = 400
METHODS = {"Random encoder": None, "SwAV": "swav", "SimCLR": "simclr", "Barlow Twins": "barlow"}


def write(scores):
    table = Table("Accuracy", list(METHODS), [scores])
    save("pretraining", [table])


def probed(method, labelled, rest):
    probe = LogisticConfig(method="logistic")
    with silenced():
        overrides = {"pretrain.method": method or "swav", "steps": STEPS}
        recipe, _, data, model = resolve(Job(read_dataset(labelled, rest), "cl", overrides))
        stages = (recipe.stages[0], probe) if method else (probe,)
        return 100 * score(Runner(recipe).run(model, stages, data.domains).model, rest)["accuracy"]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    parts = split_labelled(demo_data()[1], 0.02, "labels")
    write([probed(method, *parts) for method in METHODS.values()])


if __name__ == "__main__":
    main()
