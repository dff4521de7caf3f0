"""The user's estimator on disk. A run keeps it with skops, so opening one never unpickles."""

import importlib
import os
import zipfile
from pathlib import Path
from typing import Any

import joblib

from acclimate.data.files.table_files import is_table_file
from acclimate.errors import AcclimateError

TRUST = "ACCLIMATE_TRUSTED_MODULES"
MODEL_LIBRARIES = ("sklearn", "lightgbm", "xgboost", "catboost", "imblearn", "category_encoders")
"""Their classes are trusted, but not their functions, some of which fetch or remove files."""
PLAIN_TYPES = frozenset(
    {
        "builtins.object",
        "collections.OrderedDict",
        "collections.defaultdict",
        "numpy.dtype",
        "scipy._lib.array_api_compat.numpy._aliases.asarray",
        "scipy.interpolate._bsplines.BSpline",
        "scipy.sparse._csr.csr_array",
        "scipy.sparse._csr.csr_matrix",
    }
)
SCORE_FUNCTIONS = ("sklearn.feature_selection.", "sklearn.metrics.")
_ELSEWHERE = "give its predictions with --baseline-predictions"


def _is_trusted(name: str) -> bool:
    """By where it is defined, since a trusted module's names include all that it imports."""
    module, _, attribute = name.rpartition(".")
    package = module.partition(".")[0]
    if name in PLAIN_TYPES or package in os.environ.get(TRUST, "").replace(" ", "").split(","):
        return True
    if package not in MODEL_LIBRARIES or attribute.startswith("__") or "__main__" in module:
        return False
    found = getattr(importlib.import_module(module), attribute, None)
    home = str(getattr(found, "__module__", ""))
    if isinstance(found, type):
        return home.partition(".")[0] == package and ".externals." not in home
    return home.startswith(SCORE_FUNCTIONS)


def _opened(content: bytes, name: str) -> Any:
    from skops import io

    types = io.get_untrusted_types(data=content)
    if strange := [one for one in types if not _is_trusted(one)]:
        packages = ",".join(sorted({one.partition(".")[0] for one in strange}))
        raise AcclimateError(
            f"{name} runs code from outside scikit-learn: {', '.join(strange)}. If you trust that "
            f"code, set {TRUST}={packages} wherever the run is made or opened. Otherwise "
            f"{_ELSEWHERE}."
        )
    return io.loads(content, types)


def dumped(estimator: Any) -> bytes:
    """Only what can be opened again."""
    from skops import io

    try:
        content = io.dumps(estimator, compression=8)
        if local := [one for one in io.get_untrusted_types(data=content) if "<" in one]:
            raise TypeError(f"{local[0]} has no name by which to find it again")
        _opened(content, "Your estimator")
    except AcclimateError:
        raise
    except Exception as error:  # From the estimator's own __reduce__, say.
        raise AcclimateError(
            f"skops cannot hold your estimator: {error}. Define its functions and classes at the "
            f"top of a module, or {_ELSEWHERE}."
        ) from error
    return bytes(content)


def loaded(content: bytes, name: str, remedy: str) -> Any:
    try:
        return _opened(content, name)
    except AcclimateError:
        raise
    except ImportError as error:
        raise AcclimateError(f"{name} needs the module {error.name!r}. Install it.") from error
    except Exception as error:
        raise AcclimateError(f"Cannot open {name}: {error}. {remedy}") from error


def read_estimator(given: Any) -> Any:
    """`given` itself, or what is in the file that it names. Only here is a pickle ever opened."""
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
        return joblib.load(path)
    except (ImportError, AttributeError) as error:
        raise AcclimateError(
            f"{path} needs code that cannot be imported here ({error}). Put its module on "
            f"PYTHONPATH, or {_ELSEWHERE}."
        ) from error
    except Exception as error:
        raise AcclimateError(
            f"Cannot open {path}: it is no skops or joblib file. {remedy}"
        ) from error
