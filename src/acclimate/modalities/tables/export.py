"""Kept until text has switched to `Export.table`."""


def column_notes(layout: object) -> dict[str, str]:
    return {}
