"""A few target items under each family of views, as the encoder was given them."""

from typing import Any

import numpy as np

from acclimate.data.pool import Pool
from acclimate.models.formats import InputFormat
from acclimate.models.view_embedding import viewed
from acclimate.report.cards import row_card

PICTURES = 3
"""A sound or a series takes more room, so one of those is shown."""


def view_examples(target: Pool, layout: InputFormat) -> list[dict[str, Any]]:
    """For each item, its cards by family, after the "plain" one."""
    items = target.select(np.argsort(target.keys)[:PICTURES])
    pools = {"plain": items} | {name: viewed(items, layout, name) for name in layout.view_families}
    examples = []
    for place in np.arange(len(items))[:, None]:
        cards = {name: row_card(pool.take(place)[0], layout) for name, pool in pools.items()}
        examples.append(cards)
        if "picture" not in cards["plain"]:
            break
    return examples
