"""Printing that treats every name and path as plain text."""

import json
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

_UNWRAPPED = 10_000


def console(*, stderr: bool = False) -> Console:
    """Off a terminal nothing is wrapped, so that a line can be searched for."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _UNWRAPPED
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(text: str) -> None:
    print(text.encode(errors="backslashreplace").decode(), flush=True)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose title starts with `>` is set to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in columns:
        if title.startswith(">"):
            table.add_column(title[1:], justify="right")
        else:
            table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else str(cell) for cell in row))
    output = console()
    with output.capture() as captured:
        output.print(table)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))
