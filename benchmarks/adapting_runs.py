"""What `adapting` measures on one pair: the default, its candidates, the peers and controls."""

from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement
from unittest.mock import patch

import numpy as np
from cached_features import Features
from draws import DRAWS
from suites import accuracy as accuracy_of_file
from suites import kept

import acclimate
from acclimate.adapters.average import CANDIDATES, Average
from acclimate.adapters.contrastive import Spaces
from acclimate.adapters.reweighting import ClassPriors
from acclimate.console import silenced
from acclimate.modalities.reading import read
from acclimate.selection import delivery

VOTES = 8
_others = combinations_with_replacement(range(len(CANDIDATES)), VOTES - 1)
WEIGHTINGS = np.array([np.bincount((0, *one), minlength=len(CANDIDATES)) for one in _others])
"""Every way to share the votes among the candidates in which the source-only model has some."""


def accuracy(probabilities, truth):
    return 100 * float(np.mean(probabilities.argmax(1) == truth))


def scored(features, outcome):
    rows, found = features.data.target, {"delivered": outcome.delivered}
    for role in ("baseline", "adapted"):
        found[role] = accuracy(getattr(outcome, role).on_features(rows), features.truth)
    found |= {"adapter": outcome.evidence.best.name, "is_table": features.data.columns is not None}
    return found | {"verdict": outcome.verdict.word, "signals": outcome.verdict.signals}


def with_diagnosis(features):
    """The outcome, and the diagnosis on which the choice of an adapter rested."""
    with patch.object(delivery, "nothing_to_adapt", wraps=delivery.nothing_to_adapt) as spy:
        return features.outcome(), spy.call_args[0][0]


def candidates(features, outcome):
    """The accuracy of each candidate, of each weighting of them, and of the paper's methods."""
    data, truth, average = features.data, features.truth, Average()
    spaces = Spaces.of(data)
    votes = average.votes(data, outcome.baseline.head, spaces)
    stacked = np.stack(list(votes.values()), 2).astype(np.float32)
    found = {name: accuracy(one, truth) for name, one in votes.items()}
    found["weightings"] = [accuracy(stacked @ one, truth) for one in WEIGHTINGS.astype(np.float32)]
    found["priors"] = accuracy(ClassPriors().preview(data, outcome.baseline.head), truth)
    if data.views:
        plain = average.ridge_votes(data, replace(spaces, mapped=spaces.plain))
        found["self-trained without the map"] = accuracy(plain["self-trained"], truth)
        found["centred without the map"] = accuracy(plain["centred"], truth)
    return found


def with_draws(case, folder, backbone):
    whole, found = Features.of(case, folder, backbone), []
    for draw in DRAWS:
        features = whole.drawn(case, draw)
        outcome, diagnosis = with_diagnosis(features)
        run = scored(features, outcome) | {
            "draw": draw,
            "control": "",
            "overlap": diagnosis.overlap,
        }
        if not (delivery.nothing_to_adapt(diagnosis) or diagnosis.explained_by_priors >= 1):
            run |= candidates(features, outcome)
        found.append(run)
    uneven, unshifted = whole.drawn(case, 1), whole.without_shift(case)
    shares = np.bincount(uneven.truth, minlength=whole.data.classes) / len(uneven.truth)
    controls = {
        "Only the class shares change": (unshifted, None),
        "True shares are stated": (uneven, shares),
        "Wrong shares are stated": (uneven, np.roll(shares, 1)),
    }
    for name, (features, stated) in controls.items():
        found.append(scored(features, features.outcome(stated)) | {"draw": 1, "control": name})
    return found


def peers(case, folder, backbone):
    from array_peers import boosted, on_features  # It needs SKADA.

    whole, found = Features.of(case, folder, backbone), []
    for features in (whole.drawn(case, draw) for draw in DRAWS):
        arrays = features.data.source, features.data.labels, features.data.target
        guesses = dict(on_features(*arrays))
        guesses |= {"LightGBM": boosted(*arrays)} if whole.data.columns else {}
        found.append(
            {"peers": {k: 100 * np.mean(one == features.truth) for k, one in guesses.items()}}
        )
    return found


def whole_command(case, backbone):
    """The accuracies in the files that `adapt` writes."""
    run = acclimate.adapt(case.source, case.target, backbone=backbone, quiet=True)
    truth = read(case.target, labelled=True)
    files = {"baseline": "baseline_predictions.csv", "accuracy": "predictions.csv"}
    return {key: accuracy_of_file(run.folder / name, truth) for key, name in files.items()}


def places(options, case):
    return options.out / (options.backbone or "").replace("/", "-"), f"{case.name}.json"


def adapt_and_embed(options, case):
    """Return the command's record, and keep the pair's features, which it has just cached."""
    out, name = places(options, case)
    print(case.pair, flush=True)
    with silenced():
        found = kept(out / "commands" / name, partial(whole_command, case, options.backbone))
        Features.of(case, out / "features", options.backbone)
    return found | {"suite": case.suite}


def measure(options, case):
    """Return a record for each run of the pair. Those of earlier calls are kept under --out."""
    out, name = places(options, case)
    arguments = case, out / "features", options.backbone
    with silenced():
        runs = kept(out / "adapting" / name, partial(with_draws, *arguments))
        others = [] if options.no_peers else kept(out / "peers" / name, partial(peers, *arguments))
    for run, theirs in zip(runs, others, strict=False):
        run |= theirs
    return [run | {"suite": case.suite, "set": case.family, "pair": case.pair} for run in runs]
