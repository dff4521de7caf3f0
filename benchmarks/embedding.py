"""Embedding from files, beside each runtime on ready tensors, for photos, texts and clips."""

import os
import shutil
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from saved import Table, save
from suites import is_standard, parser

from acclimate.compute import tune_process
from acclimate.console import silenced
from acclimate.data.items import blocks
from acclimate.extras import silent_onnxruntime, silent_openvino
from acclimate.modalities.prediction import features_of
from acclimate.modalities.reading import modality_of, read, read_dataset
from acclimate.models.networks.embedder import Embedder
from acclimate.models.networks.hardware import EAGER, has_bfloat16
from acclimate.models.networks.network import SequenceEncoder
from acclimate.models.networks.openvino import Conversion, FromTokens, exported
from acclimate.pipeline.job import Job, load_job_data
from acclimate.training.recipe import Runner

KINDS = {
    "photos": ("office/dslr", "office/webcam", {"image_size": 224}, "facebook/dinov2-small"),
    "texts": (
        *(f"wild/text/amazon_reviews/{name}.csv" for name in ("books", "kitchen")),
        {"max_tokens": 128},
        None,
    ),
    "clips": (*(f"wild/audio/spoken_digits/{name}" for name in ("american", "greek")), {}, None),
}
PEER_BATCH = {"photos": 8, "texts": 16, "clips": 16}


def write(found, keep=True):
    """`found` has each kind's cells, by column."""
    rows = [[kind, *cells.values()] for kind, cells in found.items()]
    table = Table("Items per second", ["Items", *next(iter(found.values()))], rows)
    save("embedding", [table], keep)


def some(path, count):
    items = read(path, labelled=True)
    return items.select(np.sort(np.random.default_rng(0).permutation(len(items))[:count]))


def ready_batches(embedder, items, size):
    """Decoded, normalised and sorted by length, so that a peer does the network's work alone."""
    layout = embedder.network.layout
    rows = modality_of(items.kind).prepare(items, layout).pool
    order = layout.in_batch_order(np.arange(len(rows)), rows.take)
    batches = [embedder.inputs(rows.take(order[part])) for part in blocks(len(rows), size)]
    if not isinstance(embedder.module, SequenceEncoder):
        return embedder.module, [(batch,) for batch in batches]
    return FromTokens(embedder.module), list(map(embedder.module.to_tokens, batches))


def peers(module, example, file):
    """Each runtime's name, and a function of one batch."""

    def halved(*batch):
        with torch.autocast("cpu", torch.bfloat16):
            return module(*batch)

    names = [f"input{number}" for number in range(len(example))]
    with warnings.catch_warnings(action="ignore"):
        program = exported(module, example, free_axes=[0, 1] if len(names) > 1 else [0])
        torch.onnx.export(program, f=file, input_names=names, verbose=False)

    def fed(batch):
        return {name: part.contiguous().numpy() for name, part in zip(names, batch, strict=True)}

    onnxruntime, threads = silent_onnxruntime(), torch.get_num_threads()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    yield "Eager float32", module
    yield "ONNX Runtime", lambda *batch: session.run(None, fed(batch))
    if has_bfloat16(torch.device("cpu")):
        yield "bfloat16 autocast", halved
    for precision in ("f32", "bf16") if has_bfloat16(torch.device("cpu")) else ("f32",):
        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads}
        compiled = silent_openvino().Core().compile_model(file, "CPU", settings)
        yield f"OpenVINO {precision}", lambda *batch, compiled=compiled: compiled(fed(batch))


def seconds_of(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def measure(kind, data, count, rounds, scratch):
    *paths, keys, backbone = KINDS[kind]
    source, target = (some(data / path, count) for path in paths)
    job = Job(
        read_dataset(source, target),
        "reference",
        keys | ({"backbone": backbone} if backbone else {}),
    )
    recipe = job.plan().recipe
    loaded, model = load_job_data(job, recipe)
    model = Runner(recipe).run(model, recipe.stages, loaded.domains).model
    network = model.encoder.network

    def embedded():
        shutil.rmtree(scratch / "v1/features", ignore_errors=True)
        return features_of(model, replace(target)).values

    with torch.no_grad():
        module, batches = ready_batches(Embedder(network), target, PEER_BATCH[kind])
        runs = dict(peers(module.eval(), batches[0], scratch / f"{kind}.onnx"))
        for run in runs.values():
            run(*batches[0])
        work = {name: lambda run=run: [run(*b) for b in batches] for name, run in runs.items()}
        work["acclimate"] = embedded
        timings = [[seconds_of(one) for one in work.values()] for _ in range(rounds)]
    rates = dict(zip(work, len(target) / np.median(timings, 0), strict=True))
    ours, network.runtime = embedded(), EAGER
    os.environ["ACCLIMATE_RUNTIME"] = "torch"
    exact = embedded()
    os.environ["ACCLIMATE_RUNTIME"] = "openvino"
    Conversion._loaded.clear()
    cosines = torch.cosine_similarity(torch.from_numpy(ours), torch.from_numpy(exact))
    right = [
        100 * np.mean(np.array(model.classes)[model.on_features(one).argmax(1)] == target.labels)
        for one in (ours, exact)
    ]
    fastest = max(rate for name, rate in rates.items() if name != "acclimate")
    return rates | {
        "Speed beside the fastest peer": f"{rates['acclimate'] / fastest:.0%}",
        "Lowest cosine similarity": f"{cosines.min():.6f}",
        "Change in accuracy": right[0] - right[1],
    }


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=KINDS, default=list(KINDS))
    arguments.add_argument("--items", type=int, default=192, help="a quarter as many photos")
    arguments.add_argument("--rounds", type=int, default=3)
    options = arguments.parse_args()
    tune_process()
    os.environ["ACCLIMATE_RUNTIME"] = "openvino"  # So few items might not repay converting.
    found = {}
    for kind in options.only:
        count = options.items // 4 if kind == "photos" else options.items
        with tempfile.TemporaryDirectory() as scratch, silenced():
            os.environ["ACCLIMATE_CACHE"] = scratch
            found[kind] = measure(kind, options.data, count, options.rounds, Path(scratch))
    write(found, is_standard(arguments, options))


if __name__ == "__main__":
    main()
