"""Earlier names, until their callers use `adapters_for` and `validation.assess`."""

from types import SimpleNamespace
from typing import Any

from acclimate.adapters.registry import adapters_for
from acclimate.models.tasks.base import Task
from acclimate.selection.validation import assess as assess


def selector_of(task: Task) -> Any:
    return SimpleNamespace(adapters=adapters_for(task))
