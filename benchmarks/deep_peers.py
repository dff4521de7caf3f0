"""DANN and Deep CORAL beside SKADA's, with the same network, steps and optimiser."""

import copy
import time
from functools import partial
from itertools import product

import numpy as np
import torch
from draws import each_in_parallel
from saved import Table, save
from skada.deep import DANN, DeepCoral
from skada.deep.modules import GradientReversalLayer
from skorch.callbacks import LRScheduler
from suites import domain, kept, parser

from acclimate.compute import tune_process
from acclimate.console import silenced
from acclimate.modalities.reading import modality_of, read_dataset
from acclimate.models.networks.embedder import as_network
from acclimate.pipeline.job import Job, resolve
from acclimate.training.loop import learning_rate
from acclimate.training.methods.dann import discriminator
from acclimate.training.recipe import Runner

PAIRS = {
    "USPS to MNIST": ("digits/usps_train.npz", "digits/mnist_train.npz"),
    "MNIST to USPS": ("digits/mnist_train.npz", "digits/usps_train.npz"),
    "MNIST to MNIST-M": ("digits/mnist_train.npz", "digits/mnistm_train.npz"),
    "Signs": ("wild/images/traffic_signs/germany", "wild/images/traffic_signs/belgium"),
}
ITEMS, BATCH, STEPS, SEEDS = 4000, 32, 500, 5


class Discriminator(torch.nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.layers = discriminator(width, hidden)

    def forward(self, features):
        return self.layers(GradientReversalLayer.apply(features, 1)).sigmoid()


def by_skada(stage, network, domains, epochs):
    inputs = torch.cat(
        [network.to_inputs(p.take(slice(None))) for p in (domains.source.pool, domains.target)]
    )
    counts = [len(domains.source), len(domains.target)]
    labels = np.concatenate([domains.source.labels, np.full(counts[1], -1)])

    def factor(step):
        return learning_rate(stage, step) / stage.learning_rate

    settings = {
        "batch_size": BATCH, "max_epochs": epochs, "train_split": None, "verbose": 0,
        "optimizer": torch.optim.AdamW, "lr": stage.learning_rate,
        "optimizer__weight_decay": stage.weight_decay,
        "callbacks": [LRScheduler("LambdaLR", step_every="batch", lr_lambda=factor)],
    }  # fmt: skip
    settings["reg"] = stage.weight
    if stage.method == "dann":
        settings["domain_classifier"] = Discriminator(network.width, stage.hidden)
    net = (DANN if stage.method == "dann" else DeepCoral)(network.train(), "encoder", **settings)
    net.fit(inputs.numpy(), labels, sample_domain=np.repeat([1, -1], counts))
    assert sum(len(epoch["batches"]) for epoch in net.history) == stage.steps
    return net.module_.base_module_


def trial(data, pair, method, seed):
    """Each library's accuracy and seconds."""
    tune_process()
    source, target = (domain(data / part, ITEMS) for part in PAIRS[pair])
    in_epoch = max(len(source), len(target)) // BATCH
    keys = {"steps": STEPS // in_epoch * in_epoch, "batch_size": BATCH, "view": "plain"}
    keys |= {"depth": 1, "image_size": 32, "validation": 0, "seed": seed}
    with silenced():
        recipe, _, loaded, model = resolve(Job(read_dataset(source, target), method, keys))
        rows = modality_of("images").prepare(target, model.layout).pool.take(slice(None))
        ways = {
            "ours": lambda: as_network(
                Runner(recipe).run(model, recipe.stages, loaded.domains).model
            )
        }
        if method != "erm":
            start = recipe.stages[0], copy.deepcopy(as_network(model)), loaded.domains
            ways["skada"] = partial(by_skada, *start, STEPS // in_epoch)
        found = {}
        for name, train in ways.items():
            torch.manual_seed(seed)
            began, network = time.process_time(), train().eval()
            seconds = time.process_time() - began
            with torch.no_grad():
                guesses = np.array(model.classes)[network(network.to_inputs(rows)).argmax(1)]
            found[name] = 100 * np.mean(guesses == target.labels), seconds
    return found


def measure(job):
    options, *case = job
    path = options.out / "deep_peers" / f"{'-'.join(map(str, case))}.json"
    return kept(path, partial(trial, options.data, *case))


def main():
    options = parser(__doc__).parse_args()
    cases = list(product(PAIRS, ("erm", "dann", "coral"), range(SEEDS)))
    found = dict(
        zip(cases, each_in_parallel(measure, [(options, *x) for x in cases], 2), strict=True)
    )

    def figures(pair, method, library):
        return np.array([found[pair, method, seed][library] for seed in range(SEEDS)]).T

    rows = []
    for method in ("dann", "coral"):
        parts = ("erm", "ours"), (method, "ours"), (method, "skada")
        each = np.array([[figures(pair, *part) for part in parts] for pair in PAIRS])
        for name, one in zip([*PAIRS, "**Mean**"], [*each, each.mean(0)], strict=True):
            scores = [f"{row.mean():.1f} ± {row.std(ddof=1):.1f}" for row in one[:, 0]]
            lead, speed = np.mean(one[1, 0] - one[2, 0]), np.median(one[2, 1] / one[1, 1])
            rows.append([method, name, *scores, f"{lead:+.1f}", f"{speed:.2f} x"])
    columns = [
        "Method",
        "Shift",
        "ERM",
        "acclimate",
        "SKADA",
        "acclimate minus SKADA",
        "acclimate's speed",
    ]
    save("deep_peers", [Table("Accuracy", columns, rows)])


if __name__ == "__main__":
    main()
