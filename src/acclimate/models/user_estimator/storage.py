"""The user's estimator on disk. A run keeps it with skops, so opening one never unpickles.

Opening a file builds only trusted types, and checks their indices before anything is called.
"""

import copy
import importlib
import io
import json
import os
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from scipy import stats

from acclimate.data.table_files import is_table_file
from acclimate.errors import AcclimateError
from acclimate.models.user_estimator import index_checks
from acclimate.models.user_estimator.columns import parts_of

TRUST = "ACCLIMATE_TRUSTED_MODULES"
BOOSTERS = ("lightgbm", "xgboost", "catboost")
"""Most of their classes hold the address of compiled code's memory, which a file must not set."""
MODEL_LIBRARIES = ("sklearn", *BOOSTERS, "imblearn", "category_encoders")
"""Their classes are trusted, but not their functions, some of which fetch or remove files."""
SCORE_FUNCTIONS = ("sklearn.feature_selection.", "sklearn.metrics.")
"""The exceptions to that."""
TRUSTED_NAMES = re.compile(
    r"""
    # Plain data.
    builtins\.(dict|NoneType|frozenset|object|range) | collections\.(OrderedDict|defaultdict)
    | numpy\.(dtype|floating|integer|number) | pandas\.(_libs\.interval\.)?Interval
    | pandas\.(CategoricalDtype|DataFrame|Index|Series|api\.types\.pandas_dtype)
    # Functions that a transformer often holds. skops itself trusts the likes of log1p.
    | numpy\.(array|asarray|clip|mean|nan_to_num|ravel|reshape|round) | functools\.partial
    | scipy\._lib\.array_api_compat\.numpy\._aliases\.asarray
    | sklearn\.utils\.validation\.check_array
    # The compiled types that index_checks examines. No other compiled type is trusted.
    | lightgbm\.basic\.Booster | xgboost\.core\.Booster | sklearn\.tree\._tree\.Tree
    | sklearn\.neighbors\._(kd|ball)_tree\.\w+Tree | sklearn\.metrics\._dist_metrics\.\w+Distance64
    | scipy\.interpolate\._bsplines\.BSpline | scipy\.sparse\._csr\.csr_(array|matrix)
    """,
    re.VERBOSE,
)
_ELSEWHERE = "give its predictions with --baseline-predictions"


# Writing. skops cannot write an Index, a Series or a SciPy distribution. It can write a call of a
# class, so each such object is replaced by the call that builds it again.


def _call(name: str, *arguments: Any) -> Any:
    """Return an object that skops writes as a call of `name`, with these arguments."""
    module, _, attribute = name.rpartition(".")
    held = storable(arguments)
    members = {"__module__": module, "__reduce__": lambda self: (type(self), held)}
    return type(attribute, (), members)()


def _stand_in(part: Any) -> Any:
    """Return the call that builds `part`, or None if skops can write it as it is."""
    if isinstance(part, pd.Index):
        return _call("pandas.Index", part.tolist(), part.dtype, False, part.name)
    if isinstance(part, pd.Series):
        return _call("pandas.Series", part.tolist(), part.index, part.dtype, part.name)
    if isinstance(part, pd.DataFrame):
        return _call("pandas.DataFrame", list(map(list, part.to_numpy())), *part.axes)
    if isinstance(part, pd.CategoricalDtype):
        return _call("pandas.CategoricalDtype", part.categories, part.ordered)
    if isinstance(part, pd.api.extensions.ExtensionDtype):
        return _call("pandas.api.types.pandas_dtype", str(part))
    if isinstance(part, stats.distributions.rv_frozen):
        shapes, location, scale = part.dist._parse_args(*part.args, **part.kwds)
        scales = [scale] if hasattr(part, "pdf") else []  # A discrete one takes none.
        return _call(f"scipy.stats.{part.dist.name}", *shapes, location, *scales)
    if type(part) is dict and any(map(_is_misread_as_key, part)):
        return _call("builtins.dict", list(part.items()))
    return None


def _is_misread_as_key(key: Any) -> bool:
    """Return whether skops would change a key. It writes text, so False comes back as True."""
    return isinstance(key, bool) or not isinstance(key, str | int | float | np.number)


def _bound_methods(part: Any) -> list[str]:
    """Return the attributes that are its own methods, which skops takes for a cycle.

    HistGradientBoosting's early stopping leaves one.
    """
    held = getattr(part, "__dict__", {})
    bound = [name for name, value in held.items() if getattr(value, "__self__", None) is part]
    return [name for name in bound if held[name].__name__ == name]


def storable(estimator: Any) -> Any:
    """Return the estimator itself, or a copy with stand-ins. The original is never changed."""
    stand_ins: dict[int, Any] = {}

    def is_replaced(part: Any) -> bool:
        if (stand_in := _stand_in(part)) is not None:
            stand_ins[id(part)] = stand_in
        return stand_in is not None

    cyclic = [part for part in parts_of(estimator, is_replaced) if _bound_methods(part)]
    if not (stand_ins or cyclic):
        return estimator
    copies = dict(stand_ins)  # deepcopy takes what it finds here for an object's copy.
    copied = copy.deepcopy(estimator, copies)
    for part in cyclic:
        for name in _bound_methods(part):
            delattr(copies[id(part)], name)
    return copied


def dumped(estimator: Any) -> bytes:
    """Return the estimator as a skops file, or refuse one that could not be opened again."""
    from skops.io import dumps  # It takes seconds to import.

    try:
        content = dumps(storable(estimator), compression=8)
        if local := [one for one in named_types(content) if "<" in one]:
            raise TypeError(f"{local[0]} is a lambda or is defined inside a function")
        _opened(content, "Your estimator")
    except AcclimateError:
        raise
    except Exception as error:  # From the estimator's own __reduce__, say.
        raise AcclimateError(
            f"Your estimator cannot be saved in the run's skops format: {error}. Define its "
            f"functions and classes at the top level of a module, or {_ELSEWHERE}."
        ) from error
    return bytes(content)


# Reading.


def _is_trusted(name: str) -> bool:
    """Return whether a class or function may be loaded.

    What counts is where it is defined, because a module's names include all that it imports.
    """
    module, _, attribute = name.rpartition(".")
    package = module.partition(".")[0]
    by_user = os.environ.get(TRUST, "").replace(" ", "").split(",")
    if package in by_user or TRUSTED_NAMES.fullmatch(name):
        return True
    if module == "scipy.stats":
        return isinstance(getattr(stats, attribute, None), stats.rv_continuous | stats.rv_discrete)
    if package not in MODEL_LIBRARIES or attribute.startswith("__") or "__main__" in module:
        return False
    found = getattr(importlib.import_module(module), attribute, None)
    home = str(getattr(found, "__module__", ""))
    if not str(getattr(sys.modules.get(home), "__file__", "")).endswith(".py"):
        return False
    if not isinstance(found, type):
        return home.startswith(SCORE_FUNCTIONS)
    if package in BOOSTERS and not (hasattr(found, "get_params") and hasattr(found, "fit")):
        return home == f"{package}.callback"
    return home.partition(".")[0] == package and ".externals." not in home


def _check_boosters(content: bytes) -> None:
    """Check each booster in a skops file. Building one from a damaged state may already crash."""
    archive = zipfile.ZipFile(io.BytesIO(content))

    def check(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("__class__") == "Booster" and node["__loader__"] != "TypeNode":
            state = node["content"]["content"]
            if node["__module__"].startswith("lightgbm"):
                index_checks.check_lightgbm(json.loads(state["_handle"]["content"]))
            elif node["__module__"].startswith("xgboost"):
                index_checks.check_xgboost(archive.read(state["handle"]["file"]))
        return node

    json.loads(archive.read("schema.json"), object_hook=check)


def named_types(content: bytes) -> list[str]:
    """Return the classes and functions in a skops file that skops does not trust by itself."""
    from skops.io import get_untrusted_types

    return list(get_untrusted_types(data=content))


def _opened(content: bytes, name: str) -> Any:
    from skops.io import loads

    types = named_types(content)
    if strange := [one for one in types if not _is_trusted(one)]:
        packages = ",".join(sorted({one.partition(".")[0] for one in strange}))
        raise AcclimateError(
            f"{name} runs code from outside scikit-learn: {', '.join(strange)}. If you trust that "
            f"code, set {TRUST}={packages} wherever the run is made or opened. Otherwise "
            f"{_ELSEWHERE}."
        )
    _check_boosters(content)
    index_checks.check_parts(estimator := loads(content, types))
    return estimator


def loaded(content: bytes, name: str, remedy: str) -> Any:
    """Return the estimator in a skops file, or refuse the file by its `name`."""
    try:
        return _opened(content, name)
    except AcclimateError:
        raise
    except index_checks.Damaged as error:
        raise AcclimateError(f"{name} is damaged: {error}. Restore it from a copy.") from error
    except ImportError as error:
        raise AcclimateError(f"{name} needs the module {error.name!r}. Install it.") from error
    except Exception as error:
        raise AcclimateError(f"Cannot open {name}: {error}. {remedy}") from error


def read_estimator(given: Any) -> Any:
    """Return `given` itself, or what is in the file that it names. Only here is a pickle opened."""
    if not isinstance(given, str | os.PathLike):
        return given
    if not (path := Path(given)).is_file():
        raise AcclimateError(f"{path} does not exist.")
    remedy = "Save a scikit-learn estimator with skops.io.dump or joblib.dump."
    if zipfile.is_zipfile(path):
        return loaded(path.read_bytes(), str(path), remedy)
    if is_table_file(path):
        raise AcclimateError(f"{path} is a table. For predictions, use --baseline-predictions.")
    try:
        index_checks.check_parts(estimator := joblib.load(path))
        return estimator
    except index_checks.Damaged as error:
        raise AcclimateError(f"{path} is damaged: {error}. {remedy}") from error
    except (ImportError, AttributeError) as error:
        raise AcclimateError(
            f"{path} needs code that cannot be imported here ({error}). Put its module on "
            f"PYTHONPATH, or {_ELSEWHERE}."
        ) from error
    except Exception as error:
        problem = f"Cannot open {path}: it is not a skops or joblib file."
        raise AcclimateError(f"{problem} {remedy}") from error
