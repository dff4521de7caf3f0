"""The errors and warnings that reach users as a message instead of a traceback."""


class AcclimateError(ValueError):
    """Something the user can put right. The message says what to change."""


class CollapseError(AcclimateError):
    """Training degenerated. The message gives the cause and a remedy."""


class AcclimateWarning(UserWarning):
    """Something the user should know about, though the work goes on."""
