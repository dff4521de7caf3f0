"""What another environment needs in order to open a model: packages by name, and copied code."""

import importlib.metadata
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from acclimate.errors import AcclimateError
from acclimate.predicting.predictor import Predictor
from acclimate.saved.estimator_files import MODEL_LIBRARIES, named_types
from acclimate.saved.model_files import ESTIMATOR_FILE

FOR_NETWORKS = {"torch", "torchvision", "timm", "huggingface-hub", "tokenizers"}
"""Requirements that a model without a network never imports."""
OPTIONAL = ("transformers", "soundfile", "pillow_heif", "openvino")
"""Required by a network if opening the model and answering has imported them."""
MLFLOW = "mlflow-skinny"
"""MLflow would otherwise add its full package, which rules out the newest pyarrow or pandas."""


@dataclass(frozen=True)
class Needs:
    requirements: list[str]
    """As installed here, where they are known to work together."""
    code: list[Path]
    """Packages that no index has. A name would fetch whatever a stranger has published under it."""


def _is_from_an_index(distribution: str) -> bool:
    """pip notes the address of what it installs from a folder or a URL. So does conda's build."""
    installed = importlib.metadata.distribution(distribution)
    installer = (installed.read_text("INSTALLER") or "").strip()
    return installer == "conda" or bool(installer and not installed.read_text("direct_url.json"))


def _packages_used_by(package: str) -> Iterator[str]:
    """Yield the top-level packages that the package's modules have imported something from."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package:
            for value in vars(module).values():
                is_module = isinstance(value, ModuleType)
                home = value.__name__ if is_module else getattr(value, "__module__", None)
                if isinstance(home, str):
                    yield home.partition(".")[0]


def _location(package: str) -> Path:
    module = sys.modules[package]
    place = next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None))
    if package == "__main__" or place is None:
        raise AcclimateError(
            "Your estimator uses code from your script or notebook, which MLflow could not import. "
            "Move that code into a module, and adapt again."
        )
    return Path(place)


def _of_estimator(packages: set[str], known: set[str]) -> tuple[set[str], list[Path]]:
    """Return the distributions that hold the packages, and the code of those that none holds."""
    holders, names, code = importlib.metadata.packages_distributions(), set[str](), []
    waiting, seen = sorted(packages), {"acclimate", *sys.stdlib_module_names}
    while waiting:
        if (package := waiting.pop()) in seen or package not in sys.modules:
            continue
        seen.add(package)
        held = {_plain(name) for name in holders.get(package, ())}
        if package in MODEL_LIBRARIES or held & known or any(map(_is_from_an_index, held)):
            names |= held
        else:
            code.append(_location(package))
            waiting += _packages_used_by(package)
    return names, code


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def needs_of(predictor: Predictor, model_folder: Path) -> Needs:
    """Return what the predictor needs. It must have answered once, which imports what it uses."""
    stated = importlib.metadata.requires("acclimate") or ()
    names = {_plain(re.split(r"[^\w.-]", line)[0]) for line in stated if "extra ==" not in line}
    theirs: set[str] = set()
    code: list[Path] = []
    if predictor.model.encoder.own:
        files = model_folder.glob(ESTIMATOR_FILE.format("*"))
        types = [name for file in files for name in named_types(file.read_bytes())]
        theirs, code = _of_estimator({name.partition(".")[0] for name in types}, names)
    if predictor.has_network:
        names |= {_plain(name) for name in OPTIONAL if name in sys.modules}
    else:
        names -= FOR_NETWORKS
    # Without a local build's mark, such as +cpu.
    versions = {name: importlib.metadata.version(name) for name in {MLFLOW, *names, *theirs}}
    pins = [f"{name}=={versions[name].partition('+')[0]}" for name in sorted(versions)]
    return Needs(pins, [Path(__file__).parents[1], *code])
