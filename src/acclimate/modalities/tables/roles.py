"""What a model makes of each column, in the words that `check` prints."""

import re

from acclimate.data.margins import LEFT_OUT
from acclimate.modalities.tables.layout import TableFormat

_FIRST_OF_LIST = re.compile(r"(.*)\[0\]")


def column_roles(layout: TableFormat) -> dict[str, str]:
    roles = dict.fromkeys(layout.ignored, LEFT_OUT)
    for column in layout.columns:
        is_category = column.categories is not None
        roles[column.name] = "category" if is_category else "date" if column.dates else "number"
        if listed := _FIRST_OF_LIST.fullmatch(column.name):
            roles.setdefault(listed[1], "list of numbers")
    return roles
