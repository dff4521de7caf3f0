"""Methods from outside the package, which a recipe names as `package.module:Class`.

Importing runs code, so only `admit` does it, and only for what the user has just passed in. A name
that comes from a stored run is merely looked up.
"""

import hashlib
import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

from acclimate.errors import AcclimateError
from acclimate.extras import require

_ADMITTED: dict[str, type] = {}


def is_outside(method: object) -> bool:
    return isinstance(method, str) and ":" in method


def admit(method: Any, *folders: Path) -> Any:
    """Let recipes use a class or an outside name, and return the name. Others are left alone.

    A module is looked for among the installed ones, then in `folders` and the current folder.
    """
    if not (is_outside(method) or isinstance(method, type)):
        return method
    require("torch", "A method of your own")
    from acclimate.training.methods import Method

    if isinstance(method, type):
        name, found = f"{method.__module__}:{method.__qualname__}", method
        while "<locals>" in name and _ADMITTED.get(name, found) is not found:
            name += "'"  # One function can make several classes.
    else:
        places = [str(folder.resolve()) for folder in (*folders, Path())]
        sys.path += [place for place in dict.fromkeys(places) if place not in sys.path]
        try:
            name, found = method, pkgutil.resolve_name(method)
        except Exception as error:  # The module's own code may fail in any way.
            raise AcclimateError(
                f"Cannot import the method {method!r}: {type(error).__name__}: {error}. Write it "
                "as package.module:Class, for a module that is installed or in the current folder."
            ) from error
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise AcclimateError(f"{name} is not a subclass of acclimate.methods.Method.")
    _ADMITTED[name] = found
    return name


def admit_again(name: str) -> str:
    """Admit a name in a worker process too, where only the name arrives."""
    return name if name in _ADMITTED else admit(name)


def admitted(name: str) -> type:
    if name not in _ADMITTED:
        raise AcclimateError(
            f"The run names the method {name!r}, and acclimate imports no code for a stored run. "
            "Name the method in the --recipe of acclimate adapt."
        )
    return _ADMITTED[name]


def code_digest(name: str) -> str:
    """Hash a method's code, so that nothing trained before an edit passes for its result."""
    kind = admitted(name)
    try:  # A script holds more than the method, such as the call that runs it.
        text = inspect.getsource(
            kind if name.startswith("__main__:") else sys.modules[kind.__module__]
        )
    except (OSError, TypeError, KeyError):  # A notebook keeps no source for a class.
        codes = [one.__code__ for one in vars(kind).values() if inspect.isfunction(one)]
        values = [value for one in codes for value in one.co_consts if not inspect.iscode(value)]
        text = repr([values, [(one.co_code, one.co_names) for one in codes]])
    return hashlib.sha256(text.encode()).hexdigest()[:16]
