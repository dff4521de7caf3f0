"""Methods from outside the package, which a recipe names as `package.module:Class`.

Importing runs code, so only `admit` does it, and only for what the user has just passed in. A name
that comes from a stored run is merely looked up.
"""

import hashlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from acclimate.errors import AcclimateError
from acclimate.extras import require


class Admitted(NamedTuple):
    kind: type
    digest: str
    """A hash of its code, so that results from before an edit are not reused."""


_ADMITTED: dict[str, Admitted] = {}


def is_outside(method: object) -> bool:
    return isinstance(method, str) and ":" in method


def admit(method: Any, *folders: Path) -> Any:
    """Register a user's class or `package.module:Class`, and return the name that recipes use.

    Any other value is returned unchanged. A module is looked for among the installed ones, then in
    `folders` and the current folder.
    """
    if not (is_outside(method) or isinstance(method, type)):
        return method
    require("torch", "A method of your own")
    from acclimate.training.methods import Method
    from acclimate.training.stage import STAGES, Training

    is_class = isinstance(method, type)
    name = f"{method.__module__}:{method.__qualname__}" if is_class else method
    if built_in := [key for key, path in STAGES.items() if name == f"acclimate.training.{path}"]:
        return built_in[0]
    kind = method if is_class else _imported(name, folders)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise AcclimateError(f"{name} is not a subclass of acclimate.methods.Method.")
    if not issubclass(kind.Config, Training):
        raise AcclimateError(f"The Config of {name} must subclass Training or BothDomains.")
    parts = _parts(kind, _package(kind.__module__), (), set())
    digest = hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:16]
    while is_class and name in _ADMITTED and _ADMITTED[name].digest != digest:
        name += "'"  # A notebook or a function can make several classes of one name.
    _ADMITTED[name] = Admitted(kind, digest)
    return name


def _imported(name: str, folders: tuple[Path, ...]) -> object:
    places = [str(folder.resolve()) for folder in (*folders, Path())]
    sys.path += [place for place in dict.fromkeys(places) if place not in sys.path]
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # The module's own code may fail in any way.
        raise AcclimateError(
            f"Cannot import the method {name!r}: {type(error).__name__}: {error}. Write it as "
            "package.module:Class, for a module that is installed or in the current folder."
        ) from error
    module = name.partition(":")[0]
    used = getattr(sys.modules[module], "__file__", None)
    for meant in (folder / f"{module}.py" for folder in folders):
        if used and meant.exists() and not meant.samefile(used):
            raise AcclimateError(f"Both {meant} and {used} are called {module!r}. Rename one.")
    return found


def admit_again(name: str) -> Admitted:
    """Admit a name in a worker process too, where only the name arrives."""
    try:
        return _ADMITTED.get(name) or _ADMITTED[admit(name)]
    except AcclimateError as error:
        raise AcclimateError(
            f"The worker processes cannot import {name!r}. Define it in a module, or use devices=1."
        ) from error


def admitted(name: str) -> Admitted:
    if name not in _ADMITTED:
        raise AcclimateError(
            f"The run uses the method {name!r}, but for safety acclimate imports no code that a "
            "stored run names. Give the method yourself, in the --recipe of acclimate adapt."
        )
    return _ADMITTED[name]


# What a method's code consists of. It is read from memory, where it may differ from its file.


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _is_users(thing: object, home: str) -> bool:
    """Return whether a function, class or module is the user's. `home` is the method's package."""
    module = thing.__name__ if inspect.ismodule(thing) else thing.__module__
    file, package = getattr(sys.modules.get(module), "__file__", None) or "", _package(module)
    is_library = "-packages" in file or (file and package in sys.stdlib_module_names)
    return package == home or not (is_library or package in ("acclimate", "torch"))


def _parts(thing: Any, home: str, names: tuple[str, ...], seen: set[int]) -> Iterator[object]:
    """Yield the bytecode and the values of `thing`, and of all the user's code that it refers to.

    Of a module, only the attributes with these `names` count.
    """
    inner: list[Any] = []
    if thing is None or isinstance(thing, int | float | str | bytes):
        yield thing
    elif isinstance(thing, set | frozenset):
        yield sorted(map(repr, thing))
    elif isinstance(thing, tuple):
        inner = list(thing)
    elif inspect.iscode(thing):
        inner = [thing.co_code, thing.co_names, thing.co_consts]
    elif id(thing) in seen:
        return
    elif isinstance(thing, list | dict):
        seen.add(id(thing))
        inner = list(thing.items() if isinstance(thing, dict) else thing)
    elif inspect.ismodule(thing) and _is_users(thing, home):
        inner = [one for one in map(vars(thing).get, names) if not inspect.ismodule(one)]
    elif isinstance(thing, property):
        inner = [thing.fget]
    elif callable(thing) and hasattr(thing, "__wrapped__"):  # Such as under torch.no_grad().
        seen.add(id(thing))
        inner = [thing.__wrapped__]
    elif inspect.isfunction(thing) and _is_users(thing, home):
        seen.add(id(thing))
        for code in (codes := [thing.__code__]):
            codes += filter(inspect.iscode, code.co_consts)
        names = tuple(name for code in codes for name in code.co_names)
        inner = [thing.__code__, thing.__defaults__, thing.__kwdefaults__]
        inner += [cell.cell_contents for cell in thing.__closure__ or ()]
        inner += map(thing.__globals__.get, names)
    elif inspect.isclass(thing) and _is_users(thing, home):
        seen.add(id(thing))
        own = [one for name, one in vars(thing).items() if callable(one) or name[:2] != "__"]
        inner = [repr(getattr(thing, "model_fields", "")), *own, *thing.__bases__]
    for one in inner:
        yield from _parts(one, home, names, seen)
