"""What programs may rely on, as nested dicts. Run on a release to print its pin."""

import inspect
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
import typer
from samples import TINY, blob_tables, shape_images

import acclimate
import acclimate.theory

UNPINNED = {"classes", "per_class_accuracy", "skipped", "signals"}
"""Their own keys are the user's names, or diagnostics."""


def _signature(function):
    parameters = [
        p
        for p in inspect.signature(function).parameters.values()
        if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    return {
        "required": [p.name for p in parameters if p.default is p.empty],
        "positions": {p.name: n for n, p in enumerate(parameters) if p.kind != p.KEYWORD_ONLY},
        "defaults": {p.name: repr(p.default) for p in parameters if p.default is not p.empty},
    }


def members(kind):
    """With those that it inherits from acclimate's own classes."""
    own = [base for base in getattr(kind, "__mro__", [kind]) if "acclimate" in base.__module__]
    return {name: member for base in reversed(own) for name, member in vars(base).items()}


def signatures():
    found = {}
    for module in (acclimate, acclimate.theory):
        for name in module.__all__:
            thing, title = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(thing):
                found[title] = _signature(thing)
                continue
            for part, member in members(thing).items():
                if part == "__init__" or not part.startswith(("_", "set_")):
                    found[f"{title}.{part}"] = (
                        _signature(member) if inspect.isfunction(member) else {}
                    )
    return found


def flags(app):
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"theory {name}": study for name, study in commands.pop("theory").commands.items()}
    found = {}
    for name, command in commands.items():
        arguments = [p.name for p in command.params if p.param_type_name == "argument"]
        found[name] = {
            "required": sorted(p.opts[0] for p in command.params if p.required),
            "positions": {argument: n for n, argument in enumerate(arguments)},
            "defaults": {
                flag: repr(p.default)
                for p in command.params
                if not p.required
                for flag in p.opts + p.secondary_opts
            },
        }
    return found


def _keys(value):
    if isinstance(value, list) and value:
        return _keys(value[0])
    if not isinstance(value, dict):
        return {}
    return {key: {} if key in UNPINNED else _keys(part) for key, part in value.items()}


def json_keys(image_run):
    """Audits `image_run`, so give it a copy."""
    classifier, sheet = acclimate.load(image_run), Path(image_run, "audit.csv")
    outputs = {
        "summary.json": classifier.summary,
        "evaluate": classifier.evaluate(shape_images(6), attack="l2", epsilon=0.1),
        "check": acclimate.check(*blob_tables()),
        "audit --size": acclimate.audit(image_run, size=40),
    }
    pd.read_csv(sheet).assign(label="bar").to_csv(sheet, index=False)
    outputs["audit --labels"] = acclimate.audit(image_run, labels=sheet)
    outputs["summary.json, audited"] = classifier.summary
    return _keys(outputs)


def differences(pinned, current, path=""):
    """What was lost or changed. Additions are free."""
    if path.endswith("/required"):
        return [f"{path}: {name} is new" for name in current if name not in pinned]
    if not isinstance(pinned, dict):
        return [] if pinned == current else [f"{path}: was {pinned}, is {current}"]
    return [
        line
        for key, part in pinned.items()
        for line in (
            differences(part, current[key], f"{path}/{key}")
            if key in current
            else [f"{path}/{key} is gone"]
        )
    ]


def describe(app):
    with tempfile.TemporaryDirectory() as run:
        data = shape_images(60), shape_images(45, 1, True)[0]
        acclimate.adapt(*data, run, from_scratch=True, overrides=TINY, quiet=True)
        return {"signatures": signatures(), "flags": flags(app), "json": json_keys(run)}


if __name__ == "__main__":
    from acclimate.cli.main import build_app

    json.dump(describe(build_app()), sys.stdout, indent=1)
