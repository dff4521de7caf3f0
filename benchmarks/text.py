"""Every wild text pair, beside TF-IDF with logistic regression and the peers on the same features.

With --speed, the cost of one command on short texts with an empty cache instead.
"""

import json
import resource
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import suites
from saved import save, with_mean
from suites import header, is_standard, parser, row

SHORT_TEXTS = ("spam/sms.csv", "spam/youtube.csv")
COLUMNS = ["TF-IDF", "Logistic", "CORAL", "Subspace", "Source only", "acclimate"]
METHOD = (
    "The first 400 texts of each domain, cut at 128 tokens. TF-IDF is scikit-learn's, with "
    "logistic regression. The other peers get the run's own features: logistic regression, and "
    "two methods of SKADA. From email to other_mailbox the class shares flip, and the far worse "
    "adapted model is withheld by a check that was written with this pair in view."
)


def write(rows, keep=True):
    table = with_mean("Accuracy", ["Pair", *COLUMNS], rows)
    save("text", "Text", METHOD, [table], keep)


def read_domain(path, rows):
    return pd.read_csv(path, dtype=str, keep_default_na=False)[:rows]


def peers(source, target, features):
    """Each peer's name and predictions. `features` are the run's own, of both domains."""
    import skada
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def logistic():
        return LogisticRegression(max_iter=300)

    words = make_pipeline(TfidfVectorizer(sublinear_tf=True), logistic().set_params(C=10))
    yield "TF-IDF", words.fit(source["text"], source["label"]).predict(target["text"])
    count = len(source)
    rows = StandardScaler().fit(features[:count]).transform(features)
    yield "Logistic", logistic().fit(rows[:count], source["label"]).predict(rows[count:])
    classes, numbers = np.unique(source["label"], return_inverse=True)
    masked = np.concatenate([numbers, np.full(len(target), -1)])
    for name, model in (
        ("CORAL", skada.CORAL(logistic())),
        ("Subspace", skada.SubspaceAlignment(logistic(), n_components=50)),
    ):
        with warnings.catch_warnings(action="ignore"):
            model.fit(rows, masked, sample_domain=np.where(masked < 0, -2, 1))
            yield name, classes[model.predict(rows[count:])]


def score_pair(source, target, overrides, recipe):
    import acclimate
    from acclimate.data.tables import read_predictions

    run = acclimate.adapt(source, target[["text"]], recipe=recipe, overrides=overrides, quiet=True)
    guesses = dict(peers(source, target, run.embed([*source["text"], *target["text"]])))
    for name, file in (("Source only", "baseline_predictions"), ("acclimate", "predictions")):
        guesses[name] = read_predictions(run.folder / f"{file}.csv")["label"]
    truth = target["label"].to_numpy(object)
    return [100 * float(np.mean(np.asarray(guesses[name], object) == truth)) for name in COLUMNS]


def accuracy_rows(folder, rows, overrides, recipe, only):
    for entry in json.loads((folder / "index.json").read_text()):
        for pair in entry["pairs"]:
            if not only or "-".join(pair) in only:
                domains = [read_domain(folder / entry["set"] / f"{x}.csv", rows) for x in pair]
                yield [" to ".join(pair), *score_pair(*domains, overrides, recipe)]


def speed_table(folder, count, flags):
    """Rows are repeated to reach `count`, each copy numbered so that none is cached."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, Path(name).name) for name in SHORT_TEXTS]
        for name, path in zip(SHORT_TEXTS, paths, strict=True):
            frame = read_domain(folder / name, count)
            copies, places = np.divmod(np.arange(count), len(frame))
            frame = frame.iloc[places]
            frame.assign(text=frame["text"] + [f" {n or ''}" for n in copies]).to_csv(
                path, index=False
            )
        arguments = ("adapt", *paths, "--out", Path(scratch, "run"), *flags)
        _, seconds, memory = suites.acclimate(*arguments, environment={"ACCLIMATE_CACHE": scratch})
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    header("Texts in each domain", "Seconds", "CPU seconds", "Peak GB")
    row(count, seconds, usage.ru_utime + usage.ru_stime, memory)


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, default=400, help="texts in each domain")
    arguments.add_argument("--pair", action="append", help="SOURCE-TARGET; all by default")
    arguments.add_argument("--recipe", default="auto")
    arguments.add_argument("--backbone", help="in place of auto's choice, such as tf-idf")
    # What auto picks for 2,000 + 2,000 reviews on two cores, fixed so that all machines agree.
    arguments.add_argument("--max-tokens", type=int, default=128)
    arguments.add_argument("--speed", action="store_true")
    options = arguments.parse_args()
    folder = options.data / "wild" / "text"
    keys = {"max_tokens": options.max_tokens}
    keys |= {"backbone": options.backbone} if options.backbone else {}
    if options.speed:
        speed_table(folder, options.rows, suites.assignments(**keys))
    else:
        rows = list(accuracy_rows(folder, options.rows, keys, options.recipe, options.pair))
        write(rows, is_standard(arguments, options))


if __name__ == "__main__":
    main()
