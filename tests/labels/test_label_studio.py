"""The config that Label Studio is given, and each form of its exports."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import acclimate
from acclimate.labels.label_files import LabelFiles, _config
from acclimate.store.labels import Labels
from acclimate.store.run import Run

FORMS = ("export.json", "min.json", "export.csv", "export.tsv")


def read(run, given, ids):
    return LabelFiles(Run(run), Labels("0", None, []), np.array(ids, object), {}, "").read(given)


def write_export(path, annotated):
    """`annotated` has the data of each task and the value of its label, in Label Studio's form."""
    full, flat = [], []
    for number, (data, value) in enumerate(annotated, 1):
        results = [
            {"from_name": "certainty", "value": {"choices": ["sure"]}},
            {"from_name": "minutes", "value": {"number": 2}},
            *([{"from_name": "label", "value": value}] if value else []),
        ]
        skipped = {"result": [{"from_name": "label", "value": {"number": 0}}], "was_cancelled": 1}
        full.append({"id": number, "data": data, "annotations": [skipped, {"result": results}]})
        label = value and (value["choices"][0] if "choices" in value else [value])
        row = data | {"id": number, "label": label, "certainty": "sure"}
        flat += [row | {"annotator": who, "annotation_id": 2 * number + who} for who in (0, 1)]
    if path.suffix == ".json":
        path.write_text(json.dumps(full if path.stem == "export" else flat))
    else:
        table = pd.DataFrame(flat).map(lambda c: json.dumps(c) if isinstance(c, list | dict) else c)
        table.to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
    return path


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("value", "label"), [({"choices": ["[$5]"]}, "[$5]"), ({"number": -2.5}, "-2.5")]
)
def test_each_export_gives_the_items_label_and_no_other_answer(
    form, value, label, table_run, tmp_path
):
    ids, table = ["00390", "2", "1"], {"id": "7", "label": "a column"}
    data = [{"id": item, "item": item, "target": "data-0", "table": table} for item in ids]
    export = write_export(tmp_path / form, zip(data, [value, value, None], strict=True))
    sheet = read(table_run, export, ids)
    assert sheet.by_id(sheet.filled["label"]) == {"00390": label, "2": label}
    assert (sheet.targets, sheet.name) == ({"data-0"}, str(export))


def test_task_numbers_are_never_taken_for_ids(table_run, tmp_path):
    export = write_export(tmp_path / "export.csv", [({"text": "a"}, {"choices": ["cat"]})])
    for given in (export, pd.read_csv(export)):
        with pytest.raises(acclimate.AcclimateError, match="Label Studio, but it lacks the 'item'"):
            read(table_run, given, ["1"])


def test_audit_and_monitor_read_a_flat_export(table_run, tables, tmp_path):
    run, truth = shutil.copytree(table_run, tmp_path / "run"), pd.read_csv(tables[1])["label"]
    tasks = json.loads(
        Path(acclimate.audit(run, size=20, format="label-studio")["tasks"]).read_text()
    )
    labels = {task["data"]["id"]: truth[int(task["data"]["id"])] for task in tasks}
    annotated = [(task["data"], {"choices": [labels[task["data"]["id"]]]}) for task in tasks]
    export = write_export(tmp_path / "export.csv", annotated)
    acclimate.audit(run, labels=export)
    assert json.loads((run / "labels.json").read_text())["labels"] == labels
    batch = pd.read_csv(tables[1]).drop(columns="label")
    batch.to_csv(path := tmp_path / "batch.csv", index=False)
    assert acclimate.monitor(run, path, labels=export, quiet=True)["labelled"] == 20


def test_the_config_plays_embedded_clips_and_has_no_variable_in_a_class_name():
    names = ["$5-$10", "$id", "plain"]
    config = ElementTree.fromstring(_config(["audio"], names))
    assert config.find("Audio").get("decoder") == "none"
    choices = list(config.iter("Choice"))
    assert [one.get("alias", one.get("value")) for one in choices] == names
    assert not any(re.search(r"\$[\w\[\].{}]", one.get("value")) for one in choices)
