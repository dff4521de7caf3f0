"""The reference of the public names, from their source and docstrings."""

import ast
import inspect
import re
import textwrap

from markup import code, plain

import acclimate
from acclimate import attacks, losses, methods, theory
from acclimate.data.options import ReadingOptions

INTRODUCTION = """\
Only the names on this page are public. A keyword means what [the flag](commands.md) of the same \
name does. An `Input` is a path or [data in memory](../guides/inputs.md#in-memory), alone or as a \
pair `(inputs, labels)`. [Python and notebooks](../guides/python.md) has examples."""


def syntax(thing):
    """Annotations are taken as written, since evaluated ones spell their aliases out."""
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def wrapped(line):
    # Lines break only between parameters.
    bound = re.sub(r"(?<!,) ", "\N{NO-BREAK SPACE}", line)
    lines = textwrap.fill(
        bound, 80, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False
    )
    return code("python", lines.replace("\N{NO-BREAK SPACE}", " "))


def signature(name, function, returns=True):
    parameters = re.sub(r"^(self|cls)(, )?", "", ast.unparse(function.args))
    result = f" -> {ast.unparse(function.returns)}" if returns and function.returns else ""
    # Quoted annotations are there for the imports' sake.
    return wrapped(re.sub(r"(?<=[:>] )'([^']+)'", r"\1", f"{name}({parameters}){result}"))


def description(node):
    text, _, attributes = (ast.get_docstring(node) or "").partition("Attributes:\n")
    yield from (plain(" ".join(part.split())) for part in text.split("\n\n") if part.strip())
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {5,}.*)*)", attributes, re.M)
    if entries:
        yield "\n".join(f"- `{name}`: {plain(' '.join(told.split()))}" for name, told in entries)


def fields(node):
    written = (ast.unparse(part) for part in node.body if isinstance(part, ast.AnnAssign))
    marked = ("*" if field == "_: KW_ONLY" else field for field in written)
    return [field.replace(" = ", "=") for field in marked if not field.startswith("_")]


def class_blocks(kind, with_methods):
    own = [base for base in kind.__mro__ if base.__module__.startswith("acclimate.")]
    node, members = syntax(kind), {}
    for base in own if with_methods else ():
        for part in syntax(base).body:
            if isinstance(part, ast.FunctionDef):
                members.setdefault(part.name, part)
    if "__init__" in members and not hasattr(kind, "Config"):
        yield signature(kind.__name__, members["__init__"], returns=False)
    elif fields(node) and not hasattr(kind, "Config") and not hasattr(kind, "streams"):
        inherited = [field for base in reversed(own) for field in fields(syntax(base))]
        yield wrapped(f"{kind.__name__}({', '.join(inherited)})")
    yield from description(node)
    for name, method in members.items():
        if name.startswith("_"):
            continue
        yield f"### {kind.__name__}.{name}"
        if any("property" in ast.unparse(one) for one in method.decorator_list):
            yield code("python", f"{name}: {ast.unparse(method.returns).strip(chr(39))}")
        else:
            yield signature(name, method)
        yield from description(method)


def name_blocks(module, name, with_methods=True):
    thing = getattr(module, name)
    if thing.__name__ != name:
        yield f"Another name for [{thing.__name__}](#{thing.__name__.lower()})."
    elif inspect.isclass(thing):
        yield from class_blocks(thing, with_methods)
    else:
        yield signature(name, syntax(thing))
        yield from description(syntax(thing))


def blocks():
    yield "# Python"
    yield INTRODUCTION
    for name in sorted(acclimate.__all__, key=lambda name: (name[0].isupper(), "Error" in name)):
        yield f"## {name}"
        yield from name_blocks(acclimate, name)
    yield "## Reading options"
    yield "The keywords that `**reading_options` stands for. `Names` is one column or several."
    yield code("python", "\n".join(fields(syntax(ReadingOptions))))
    for module in (methods, losses, attacks, theory):
        yield f"## {module.__name__}"
        yield plain(module.__doc__)
        for name in module.__all__:
            yield f"### {name}"
            yield from name_blocks(module, name, with_methods=name == "Method")
