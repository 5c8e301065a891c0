"""Figures as the terminal and the report show them. Unknown stays empty."""

from decimal import Decimal
from typing import Any


def number(value: Any, spec: str = ",.0f") -> str:
    return "" if value is None or value != value else format(value, spec)


def percent(fraction: float) -> str:
    """Two digits, however small, and no exponent."""
    return f"{Decimal(f'{100 * fraction:.2g}'):f}%"


def plain(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "; ".join(map(plain, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None or value != value else str(value)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
