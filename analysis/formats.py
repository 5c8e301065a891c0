"""Figures as the terminal and the report show them. Unknown stays empty."""

from typing import Any


def number(value: Any, spec: str = ",.0f") -> str:
    return "" if value is None or value != value else format(value, spec)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
