"""Everything that a user waits for, each beside a bare script or call in the same run."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
from itertools import count
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pandas as pd
from draws import labels_of, write_part
from saved import Table, save
from scale import PLAIN_LIGHTGBM, write_table
from suites import acclimate as command
from suites import is_standard, parser

import acclimate
from acclimate.extras import silent_onnxruntime

ROWS, ROUNDS = 5000, 5
ITEMS, MANY_ITEMS = 400, 4000
BARE_PREDICT = """
import sys, lightgbm, pandas as pd
model = lightgbm.Booster(model_file=sys.argv[1])
table = pd.read_csv(sys.argv[2]).drop(columns="label")
words = dict.fromkeys(table.select_dtypes(exclude="number"), "category")
chances = model.predict(table.astype(words))
pd.DataFrame({"label": chances > 0.5, "confidence": chances}).to_csv(sys.argv[3], index_label="id")
"""
ONE_PASS = """
import sys, time, acclimate
from acclimate.compute import tune_process
from acclimate.modalities.reading import read
tune_process()
run, inputs = acclimate.load(sys.argv[1]), [read(one, labelled=True) for one in sys.argv[2:4]]
began = time.monotonic()
for items in inputs:
    run.embed(items)
open(sys.argv[4], "w").write(str(time.monotonic() - began))
"""
ENCODED = {
    "photos": ("wild/images/aerial_scenes/merced", "wild/images/aerial_scenes/rsscn"),
    "small pictures": ("cifar10/train", "cifar10/train"),
    "texts": ("wild/text/amazon_reviews/books.csv", "wild/text/amazon_reviews/kitchen.csv"),
    "clips": ("wild/audio/spoken_digits/american", "wild/audio/spoken_digits/european"),
}


def script(code, *arguments):
    return lambda: subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True)


def medians(work, rounds=ROUNDS, calls=1):
    """The seconds of each call. The first round warms the caches up, and does not count."""
    times = [
        [timeit.timeit(one, number=calls) / calls for one in work.values()]
        for _ in range(rounds + 1)
    ]
    return dict(zip(work, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def line(what, given, ours, peer, theirs):
    unit, scale = ("s", 1) if ours > 0.5 else ("ms", 1000)
    return [
        what,
        given,
        f"{ours * scale:.3g} {unit}",
        peer,
        f"{theirs * scale:.3g} {unit}",
        f"{ours / theirs:.2f}",
    ]


def bare_model(source):
    import lightgbm

    rows = pd.read_csv(source)
    labels, words = rows.pop("label"), rows.select_dtypes(exclude="number")
    rows = rows.astype(dict.fromkeys(words, "category"))
    ready = rows.assign(**{name: rows[name].cat.codes for name in words}).to_numpy(float)
    return lightgbm.LGBMClassifier(verbosity=-1).fit(rows, labels), ready


def first_item(run):
    """Start the labelling page's server, and fetch the page and its first item."""
    starting = [sys.executable, "-m", "acclimate", "label", run, "--no-browser"]
    with subprocess.Popen(starting, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        address = server.stdout.readline().decode().strip()
        for path in ("/?", "/item?id=0-0&"):
            urlopen(address.replace("/?", path)).read()
        server.kill()


def commands(name, source, target, place):
    run, out, numbers = place / "run", place / "out.csv", count()
    bare_model(source)[0].booster_.save_model(place / "trees.txt")
    command("adapt", source, target, "--out", run)
    drawn = pd.read_csv(acclimate.audit(run, size=60)["sheet"])["id"]
    pd.DataFrame({"id": drawn, "label": labels_of(target)[drawn]}).to_csv(
        labels := place / "labels.csv", index=False
    )
    pd.read_csv(target).drop(columns="label").to_csv(batch := place / "batch.csv", index=False)

    def new():
        return place / f"run{next(numbers)}"

    def on_a_copy(verb, *arguments):
        return lambda: command(verb, shutil.copytree(run, new()), *arguments)

    found = medians({
        "predicts": script(BARE_PREDICT, place / "trees.txt", target, place / "bare.csv"),
        "fits and predicts": script(PLAIN_LIGHTGBM, source, target, place / "bare.csv"),
        "predict": lambda: command("predict", run, target, "--out", out),
        "audit": on_a_copy("audit", "--size", 100),
        "audit --labels": on_a_copy("audit", "--labels", labels),
        "monitor": on_a_copy("monitor", batch),
        "evaluate": on_a_copy("evaluate", target),
        "export": lambda: command("export", run, "--out", place / "model.onnx"),
        "label": lambda: first_item(shutil.copytree(run, new())),
        "check": lambda: command("check", source, target),
        "adapt": lambda: command("adapt", source, target, "--out", new()),
        "update": lambda: command("update", run, "--labels", labels, "--out", new()),
    })  # fmt: skip
    for verb in list(found)[2:]:
        peer = "fits and predicts" if verb in ("adapt", "update") else "predicts"
        yield line(f"`acclimate {verb}`", name, found[verb], f"A script that {peer}", found[peer])


def calls(name, source, target, place):
    (peer, ready), run = bare_model(source), acclimate.load(place / "run")
    rows = pd.read_csv(target).drop(columns="label")
    both = pd.concat([pd.read_csv(source).drop(columns="label"), rows], ignore_index=True)
    labels = np.concatenate([labels_of(source), np.full(len(rows), -1, object)])
    fitted = acclimate.AdaptiveClassifier().fit(both, labels)
    session = silent_onnxruntime().InferenceSession(place / "model.onnx")
    kinds = {"tensor(string)": object, "tensor(float)": np.float32, "tensor(double)": float}
    for size, repeats in ((1, 200), (16, 50), (ROWS, 2)):
        some, array, record = rows[:size], ready[:size], rows.iloc[0].to_dict()
        fed = {
            one.name: some[one.name]
            .fillna("" if "string" in one.type else np.nan)
            .to_numpy(kinds[one.type])
            for one in session.get_inputs()
        }
        work = {
            "A bare call": lambda array=array: peer.booster_.predict(array),
            "`predict`, of a DataFrame": lambda some=some: run.predict(some),
            "The estimator's `predict`": lambda some=some: fitted.predict(some),
            "The ONNX file": lambda fed=fed: session.run(None, fed),
        } | (
            {"`predict`, of a dict": lambda record=record: run.predict(record)} if size == 1 else {}
        )
        found = medians(work, calls=repeats)
        for what in list(found)[1:]:
            yield line(what, f"{name}, {size:,}", found[what], "A bare call", found["A bare call"])


def encoders(kind, data, place):
    items = MANY_ITEMS if kind == "small pictures" else ITEMS
    inputs = [place / f"{role}{Path(ENCODED[kind][0]).suffix}" for role in ("source", "target")]
    for path, part in zip(inputs, ENCODED[kind], strict=True):
        order = np.random.default_rng(0).permutation(len(labels_of(data / part)))
        is_second_half = path == inputs[1] and part == ENCODED[kind][0]
        write_part(data / part, np.sort(order[items * is_second_half :][:items]), path)
    os.environ["ACCLIMATE_CACHE"] = str(place / "cache")
    seconds = command("adapt", *inputs, "--out", place / "run")[1]
    shutil.rmtree(place / "cache/v1/features")
    script(ONE_PASS, place / "run", *inputs, place / "seconds")()
    sizes = " + ".join(f"{len(labels_of(path)):,}" for path in inputs)
    return line(
        "`acclimate adapt`",
        f"{sizes} {kind}",
        seconds,
        "One pass",
        float((place / "seconds").read_text()),
    )


def cost(*arguments):
    """A command's seconds and peak GB. A child's peak starts at its parent's, so that is small."""
    code = "import suites, sys; print(*suites.acclimate(*sys.argv[1:])[1:])"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return list(map(float, subprocess.check_output(command, cwd=Path(__file__).parent).split()))


def growth(place):
    """Ten times as much of one thing."""

    def adapted(rows=2000, columns=20, classes=3):
        generator = np.random.default_rng(0)
        centres, labels = (
            generator.normal(size=(classes, columns)) * 3 / columns**0.5,
            np.arange(rows) % classes,
        )
        for name, shift in (("source", 0), ("target", 0.3)):
            values = centres[labels] + generator.normal(shift, 1, (rows, columns))
            table = (
                pd.DataFrame(values.round(4))
                .add_prefix("x")
                .assign(label=[f"c{n}" for n in labels])
            )
            table.to_csv(place / f"{name}.csv", index=False)
        shutil.rmtree(place / "run", ignore_errors=True)
        return cost("adapt", place / "source.csv", place / "target.csv", "--out", place / "run")

    def updated(labels):
        rows = pd.read_csv(place / "target.csv")["label"][:labels]
        rows.to_csv(place / "labels.csv", index_label="id")
        return cost(
            "update",
            place / "run",
            "--labels",
            place / "labels.csv",
            "--out",
            place / f"with{labels}",
        )

    def monitored(first, batches):
        rows = pd.read_csv(place / "target.csv").drop(columns="label")
        for number in range(first, batches):
            acclimate.monitor(
                place / "run", rows.sample(200, random_state=number), name=f"b{number}", quiet=True
            )
        rows.sample(200, random_state=batches).to_csv(place / "batch.csv", index=False)
        return cost("monitor", place / "run", place / "batch.csv", "--name", f"last{batches}")

    larger = {
        "Rows, from 2,000": adapted(rows=20_000),
        "Columns, from 20": adapted(columns=200),
        "Classes, from 3": adapted(classes=30),
    }
    small = adapted()
    pairs = {f"`adapt`: {name.lower()}": (small, one) for name, one in larger.items()}
    pairs["`update`: labels, from 100"] = updated(100), updated(1000)
    pairs["`monitor`: earlier batches, from 10"] = monitored(0, 10), monitored(10, 100)
    for name, (before, after) in pairs.items():
        yield [name, before[0], after[0], f"{before[1]:.2f}", f"{after[1]:.2f}"]


def main():
    arguments = parser(__doc__)
    parts = ["tables", *ENCODED, "growth"]
    arguments.add_argument("--only", nargs="+", choices=parts, default=parts)
    options, rows, grown = arguments.parse_args(), [], []
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("PYTHONPYCACHEPREFIX", f"{folder}/bytecode")

        def place():
            return Path(tempfile.mkdtemp(dir=folder))

        if "tables" in options.only:
            for is_target, path in enumerate(made := [Path(folder, f"{n}.csv") for n in "st"]):
                write_table(path, ROWS, is_target)
            adult = [
                options.data / f"wild/tables/adult/{name}.csv" for name in ("college", "degree")
            ]
            for name, inputs in {"Adult": adult, "Made up": made}.items():
                rows += [*commands(name, *inputs, own := place()), *calls(name, *inputs, own)]
        rows += [encoders(kind, options.data, place()) for kind in ENCODED if kind in options.only]
        grown += growth(place()) if "growth" in options.only else []
    tables = [
        Table(
            "Times: a lower ratio is better",
            ["What", "Input", "acclimate", "Peer", "Its time", "Ratio"],
            rows,
        ),
        Table(
            "With ten times as much",
            ["What grows", "Seconds before", "Seconds after", "GB before", "GB after"],
            grown,
        ),
    ]
    save("timings", tables, is_standard(arguments, options))


if __name__ == "__main__":
    main()
