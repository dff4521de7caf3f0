"""The reference of the commands, from what their --help is made of."""

import inspect
import re
import textwrap
from collections import Counter

import typer.main
from markup import code, plain, table

from acclimate.cli.main import build_app

INTRODUCTION = """\
Every command has `--help`. Results go to stdout and progress to stderr. The exit status is 0 on \
success, 2 for a mistake that you can put right, and 130 after Ctrl-C or SIGTERM. An option that \
several commands take is described once, under [shared options](#shared-options). See also the \
[forms of input](../guides/inputs.md) and the \
[environment variables](runs.md#environment-variables)."""
SHARED_BY = 3


def is_option(parameter):
    return parameter.param_type_name == "option"


def name_of(parameter):
    if is_option(parameter):
        return "/".join([*parameter.opts, *parameter.secondary_opts])
    return parameter.name.upper()


def meaning(parameter):
    text = re.sub(r"(?<![\w`-])(--[a-z][a-z-]*)", r"`\1`", parameter.help or "")
    default = parameter.show_default
    if not isinstance(default, str):
        default = None if isinstance(parameter.default, bool) else parameter.default
    return plain(text if default in (None, (), "") else f"{text} Default: {default}.")


def row(parameter):
    return f"`{name_of(parameter)}`", meaning(parameter)


def usage(words, command):
    """Arguments first, then the options that must be given, then the rest."""
    parts = []
    for parameter in sorted(command.params, key=lambda p: (is_option(p), not p.required)):
        part = name_of(parameter)
        if is_option(parameter) and not parameter.is_flag:
            part += f"={parameter.metavar or parameter.name.rpartition('_')[2].upper()}"
        parts.append(part if parameter.required else f"[{part}]")
    line = " ".join(["acclimate", *words, *parts])
    return textwrap.fill(line, 80, subsequent_indent="    ", break_on_hyphens=False)


def group_blocks(group, words=()):
    heading = "#" * (2 + len(words))
    rows = (row(one) for command in group.commands.values() for one in command.params)
    shared = [one for one, count in Counter(rows).items() if count >= SHARED_BY]
    subgroups = {name: one for name, one in group.commands.items() if hasattr(one, "commands")}
    for name, command in group.commands.items():
        if name in subgroups:
            continue
        yield f"{heading} {' '.join([*words, name])}"
        yield plain(inspect.cleandoc(command.help))
        yield code("text", usage([*words, name], command))
        if own := [one for one in map(row, command.params) if one not in shared]:
            yield table(["Option", "Meaning"], own)
    yield f"{heading} Shared options" + "".join(f" of {word}" for word in words)
    yield table(["Option", "Meaning"], shared)
    for name, subgroup in subgroups.items():
        yield f"{heading} {name}"
        yield plain(inspect.cleandoc(subgroup.help))
        yield from group_blocks(subgroup, (*words, name))


def blocks():
    yield "# Commands"
    yield INTRODUCTION
    yield from group_blocks(typer.main.get_command(build_app()))
