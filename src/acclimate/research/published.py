"""The papers' settings and reported accuracies, in percent."""

from dataclasses import dataclass

_ORDER = (
    "living17",
    "nonliving26",
    "entity13",
    "entity30",
    "fmow",
    "visda",
    "officehome",
    "cifar10",
)
_STOC_TABLES = {
    ("uda", "ERM"): (60.31, 45.54, 68.32, 55.75, 56.50, 20.91, 9.51, 74.33),
    ("uda", "ST"): (71.29, 56.79, 77.93, 66.37, 56.79, 38.03, 10.47, 78.19),
    ("uda", "CL"): (74.14, 57.02, 76.58, 66.01, 61.78, 63.49, 22.63, 77.51),
    ("uda", "STOC"): (82.22, 62.23, 81.84, 72.00, 65.25, 70.08, 27.12, 79.94),
    ("uda", "CL (source only)"): (67.3, 49.1, 71.5, 58.5, 53.9, 33.3, 21.7, 77.7),
    ("uda", "STOC (source only)"): (75.0, 58.4, 79.8, 67.5, 56.3, 42.7, 25.7, 77.8),
    ("ssl", "ERM"): (76.8, 64.9, 80.1, 70.4, 33.6, 99.2, 32.0, 85.5),
    ("ssl", "ST"): (85.4, 75.7, 85.4, 77.3, 33.6, 99.2, 32.0, 93.1),
    ("ssl", "CL"): (91.15, 84.58, 90.73, 85.47, 43.05, 97.67, 49.73, 91.78),
    ("ssl", "STOC"): (92.00, 85.95, 91.27, 86.14, 44.43, 97.70, 49.95, 93.06),
}
WEIGHT_DECAYS = (1e-3, 1e-4, 1e-5, 0.0)

PERCENTS = (0, 200, 500, 900)
_TRANSFER_TABLE = {
    "aircraft": {"plain": (17.3, 17.6, 17.9, 19.9), "adversarial": (21.2, 20.9, 24.0, 24.5)},
    "flowers": {"plain": (60.7, 64.9, 65.4, 66.5), "adversarial": (66.9, 68.1, 70.0, 70.1)},
    "food": {"plain": (33.7, 36.0, 36.7, 37.2), "adversarial": (35.8, 37.5, 39.4, 40.8)},
    "pets": {"plain": (43.2, 44.9, 48.4, 49.0), "adversarial": (47.9, 53.1, 58.9, 59.6)},
}


@dataclass(frozen=True)
class Schedule:
    batch_size: int
    epochs: int
    learning_rates: tuple[float, ...]


_BREEDS = Schedule(256, 40, (0.4, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005))
_WILDS_RATES = (0.01, 0.003, 0.001, 0.0003, 0.0001)
BREEDS = _ORDER[:4]
SCHEDULES = dict.fromkeys(BREEDS, _BREEDS) | {
    "fmow": Schedule(64, 30, _WILDS_RATES),
    "officehome": Schedule(96, 50, _WILDS_RATES),
    "visda": Schedule(96, 10, (0.03, 0.01, 0.003, 0.001, 0.0003)),
    "cifar10": Schedule(200, 50, (0.2, 0.1, 0.05, 0.01, 0.003, 0.001)),
}


def stoc_accuracy(benchmark: str, setting: str, recipe: str) -> str:
    """Garg et al. 2023, Tables 1, 2, 5 and 6. Empty where the paper has no figure."""
    row = _STOC_TABLES.get((setting, recipe))
    return str(row[_ORDER.index(benchmark)]) if row else ""


def transfer_accuracy(task: str, training: str, percent: float) -> str:
    """Deng et al. 2021, with ImageNet as the source. Empty where we have no figure."""
    if task not in _TRANSFER_TABLE or percent not in PERCENTS:
        return ""
    return str(_TRANSFER_TABLE[task][training][PERCENTS.index(int(percent))])
