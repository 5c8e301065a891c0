"""Format numbers for the terminal and the report. An unknown value becomes empty text."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def number(value: Any, spec: str = ",.0f") -> str:
    """Format by one of Python's format specs, by `ms` for a time, or by `3` for three digits."""
    if value is None or value != value:
        return ""
    if spec == "3":
        return significant(value)
    return milliseconds(value) if spec == "ms" else format(value, spec)


def milliseconds(value: float) -> str:
    """Format to a tenth of a millisecond, but with at least three digits."""
    return significant(value) if 0 < value < 10 else f"{value:,.1f}"


def significant(value: float | None) -> str:
    """Format with three digits, which is all that a prediction is good for, and no exponent."""
    return "" if value is None else f"{Decimal(f'{value:.2e}'):,f}"


def abbreviated(amount: float, *, trimmed: bool = False) -> str:
    """Format parameters or tokens as people say them: 125M, 1.30B, or if `trimmed` 1.3B."""
    rounded = float(f"{amount:.2e}")
    for unit, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= unit:
            return (f"{rounded / unit:g}" if trimmed else significant(rounded / unit)) + letter
    return f"{rounded:g}"


def size_text(size: float | None) -> str:
    return "" if size is None else f"{size:,}"


def percent(fraction: float) -> str:
    """Format with two significant digits, however small the value, and no exponent."""
    return f"{Decimal(f'{round(100 * fraction, 9) or 0:.2g}'):f}%"


def signed_percent(fraction: float) -> str:
    return f"{'+' if fraction > 5e-12 else ''}{percent(fraction)}"


def plain(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "; ".join(map(plain, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None or value != value else str(value)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def markdown_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(markdown_text, cells)) for cells in (titles, *rows)]
    lines.insert(1, ["---"] * len(titles))
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
