"""The guides' commands, run in order on tiny files that have the names in each guide.

Only options that keep a run short and offline are added. The research guide has a test of its own.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from everyday_tables import clouds
from kinds import KINDS
from manual_pages import DOCS, run_example
from number_samples import spectra
from samples import TINY, flags, shape_images, write_folder
from signal_samples import long_table, waves, write_clips
from text_samples import reviews

import acclimate

pytestmark = pytest.mark.slow

NEED_THE_PAPERS_DATA = "--root"
"""tests/research/test_paper_benchmarks.py runs those commands on made-up data."""


def commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S):
        for line in block.replace("\\\n", "").splitlines():
            if line.startswith("acclimate ") and NEED_THE_PAPERS_DATA not in line:
                yield shlex.split(line, comments=True)[1:]


def write_tables(*names, change=lambda table: table):
    for seed, name in enumerate(names):
        table = clouds(seed, 120)
        table["label"] = np.where(table["label"] == table["label"].min(), "fraud", "honest")
        change(table).to_csv(name, index=False)


def write_images(*names):
    for seed, name in enumerate(names):
        write_folder(Path(name), *shape_images(24, seed, shifted=bool(seed)))


def tiny_encoder():
    return ["--backbone", KINDS["images"].backbone(Path.cwd())]


def table_run(*batches):
    write_tables("source.csv", "target.csv", *batches)
    acclimate.adapt("source.csv", "target.csv", "run", quiet=True)


# Each function writes a guide's files. It returns the options to add, by a word of the command.


def decisions():
    write_tables("source.csv", "target.csv", "new.csv")
    write_images("source", "target")
    return {"--unknown": tiny_encoder()}


def monitoring():
    table_run("june.csv")


def network():
    import timm
    import torch

    write_images("new-photos")
    torch.manual_seed(0)
    config = {"input_size": (3, 32, 32)}
    model = timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay=config)
    names = {"label_names": ["cat", "dog"]}
    timm.models._hub.save_for_hf(model, "my-model", names, safe_serialization=True)
    torch.save(timm.create_model("resnet18", num_classes=2).state_dict(), "best.pt")
    quick = flags({"teacher": "none", "steps": 1, "batch_size": 4})
    return {"my-model": quick, "best.pt": [*quick, "--image-size", 32]}


def own_model():
    def with_columns(table):
        names = ["time_in_hospital", "number_inpatient", "number_emergency", "number_diagnoses"]
        return table.set_axis([*names, "label"], axis=1).assign(age="old", insulin="no")

    write_tables("emergency.csv", "referral.csv", change=with_columns)
    shutil.copy("referral.csv", "target.csv")
    run_example("guides/own-model.md", ".", "joblib.dump")


def pictures():
    write_images("old_camera", "new_camera", "source", "target")
    Path("classes.csv").write_text("label,description\nbar,a wide bar\nbox,a box\npillar,a post\n")
    return {"adapt": tiny_encoder()}


def regression():
    spectra(80).to_csv("first.csv", index=False)
    spectra(80, 1, instrument=1.5).to_csv("second.csv", index=False)
    shutil.copy("second.csv", "target.csv")


def reproducing():
    write_images("SOURCE", "TARGET", "LABELLED")
    small = {"backbone": "small-cnn", "image_size": 16, "pretrained": "false"}
    return {"compare": [*flags(TINY | small), "--seeds", 1]}


def robust():
    write_images("SOURCE", "POOL", "LABELLED", "NEW_TASK", "DIR/train", "DIR/test")
    return {"adapt": flags(TINY), "benchmark": [*flags(TINY), "--seeds", 1, "--percents", 100]}


def scaling():
    write_images("SOURCE", "TARGET")
    # tests/training/test_processes.py starts several processes.
    return {"adapt": [*flags(TINY), "--recipe", "erm", "--devices", 1]}


def series():
    for seed, name in enumerate(("machine_a.npz", "machine_b.npz")):
        np.savez(name, **dict(zip(("series", "labels"), waves(24, seed), strict=True)))
    files = {"window": ("left_wrist.csv", "right_wrist.csv"), "session": ("lab.csv", "field.csv")}
    for column, names in files.items():
        for seed, name in enumerate(names):
            table = long_table(*waves(12, seed, steps=192 if column == "session" else 48))
            table.rename(columns={"unit": column, "t": "time"}).to_csv(name, index=False)


def sites():
    def with_hospitals(table):
        return table.assign(hospital=[f"h{n % 4}" for n in range(len(table))])

    write_tables("hospitals.csv", change=with_hospitals)
    write_tables("new.csv")


def sound():
    write_clips(Path("studio_clips"), 18)
    write_clips(Path("phone_clips"), 12, gain=0.1)
    return {"adapt": ["--backbone", "log-mel"]}


def text():
    reviews(topic=0).to_csv("book_reviews.csv", index=False)
    reviews(topic=1).to_csv("kitchen_reviews.csv", index=False)
    return {"adapt": ["--backbone", "tf-idf"]}


PREPARE = {"export": table_run, "labelling": table_run, "serving": table_run} | {
    one.__name__.replace("_", "-"): one
    for one in (
        decisions,
        monitoring,
        network,
        own_model,
        pictures,
        regression,
        reproducing,
        robust,
        scaling,
        series,
        sites,
        sound,
        text,
    )
}
GUIDES = [page for page in sorted(DOCS.glob("guides/*.md")) if any(commands(page))]


def fill_in(label_file):
    drawn = pd.read_csv(label_file)[["id"]]
    labels = pd.read_csv("target.csv")["label"]
    drawn.assign(label=labels[drawn["id"]].to_numpy()).to_csv(label_file, index=False)


@pytest.mark.parametrize(
    "page", [page for page in GUIDES if page.stem != "research"], ids=lambda page: page.stem
)
def test_a_guides_commands_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The two servers would wait for Ctrl-C.
    monkeypatch.setattr("acclimate.labels.server.serve_until_stopped", lambda *_: None)
    monkeypatch.setattr("acclimate.deploy.serve.app.run_server", lambda *_: None)
    added = PREPARE[page.stem]() or {}
    for words in commands(page):
        if "--labels" in words:
            fill_in(words[words.index("--labels") + 1])
        out = Path(words[words.index("--out") + 1]) if "--out" in words else None
        if out:  # A guide's examples are alternatives, and may use the same folder.
            shutil.rmtree(out, ignore_errors=True)
        more = [option for word in words for option in added.get(word, ())]
        if ">" in words:
            Path(words[-1]).write_text(cli(*words[:-2], ok=True).out)
        else:
            cli(*words, *more, ok=True)
        assert out is None or out.exists()
