"""Small pieces of English that messages and pages share."""


def counted(number: float, noun: str) -> str:
    """As in "1 point" and "1,200 labels". The number is rounded to a whole one."""
    return f"{number:,.0f} {noun}{'' if round(number) == 1 else 's'}"


def amount(number: float) -> str:
    """To three significant figures, or in full from 100 up: 0.0412, 7.50, 136,204."""
    if not number:
        return "0"
    return f"{number:,.0f}" if 100 <= abs(number) < 1e15 else f"{number:#.3g}".removesuffix(".")
