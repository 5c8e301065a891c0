"""Print to the terminal. Brackets in names and paths are never read as Rich's markup."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Sequence

from rich.console import Console

from megasweep.sweeps.files import printable

_UNWRAPPED = 10_000


def console(*, stderr: bool = False) -> Console:
    """Off a terminal nothing is wrapped or animated, so that a line can be searched for.

    That includes a notebook, whose kernel sets FORCE_COLOR.
    """
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        markup=False,
        highlight=False,
        emoji=False,
        width=None if is_terminal else _UNWRAPPED,
        force_terminal=None if is_terminal else False,
        force_jupyter=False,
    )


def say(text: str) -> None:
    print(printable(text), flush=True)


def say_once() -> Callable[[str], None]:
    """Return a `say` that leaves out what it has said before."""
    return functools.cache(say)


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(content: object) -> None:
    """Print with pydantic's encoder, since json takes seconds to indent a large plan."""
    from pydantic_core import PydanticSerializationError, to_json

    try:
        print(to_json(content, indent=2).decode("ascii"))
    except (PydanticSerializationError, UnicodeError):  # these need its escapes
        print(json.dumps(content, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    say(table_text(columns, rows))


def table_text(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out a table, faster than Rich. A title that starts with `>` aligns its column right."""
    titles = [title.lstrip(">") for title in columns]
    cells = [titles, *(["" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if title.startswith(">") else str.ljust for title in columns]
    lines = (
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
