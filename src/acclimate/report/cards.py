"""One item of any kind, ready for a template."""

from typing import Any

from acclimate.data.items import Items
from acclimate.modalities.registry import modality_of
from acclimate.report.html import data_uri, picture


def card(items: Items, position: int, side: int) -> dict[str, Any]:
    """Those of "picture", "cells", "text" and "audio" that the item has."""
    shown = modality_of(items.kind).show(items, position)
    parts = {
        "picture": None if shown.picture is None else picture(shown.picture, side),
        "cells": shown.cells,
        "text": shown.text,
        "audio": shown.audio and data_uri(shown.audio, "audio/wav"),
    }
    return {name: part for name, part in parts.items() if part is not None}
