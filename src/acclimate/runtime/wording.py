"""Small pieces of English that messages and pages share."""


def counted(number: float, noun: str) -> str:
    """As in "1 point" and "1,200 labels". The number is rounded to a whole one."""
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"
