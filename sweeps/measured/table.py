"""Read a CSV file however a spreadsheet saved it, and write it back with more columns."""

import csv
import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from megasweep.sweeps.errors import UsageError, either
from megasweep.sweeps.files import decode_text

_LARGEST_BYTES = 2**27
_MOST_TITLE_LINES = 11
_SEPARATORS = [",", ";", "\t", "|"]
_REMEMBERED_CELLS = 4096  # a table repeats a few sizes in every row
_KNOWN = {"tp", "pp", "layers", "hidden", "world_size", "micro_batch"}
_HINT = "gpu, world_size, layers, hidden, tp and pp. docs/prediction.md lists the columns"
_LOCAL_NUMBER = re.compile(r"-?\d+([.,]\d+)+([eE][+-]?\d+)?")
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.,]+(e[+-]?\d+)?$)", re.IGNORECASE)
_EMPTY = {"", "nan", "na", "n/a", "#n/a", "null", "-", "?"}
_YES = {"1", "true", "yes", "y", "on", "x"}
_NO = {"0", "false", "no", "n", "off"}
_LARGEST = 2**40


@dataclass(frozen=True)
class Table:
    titles: list[str]  # in lower case, with underscores
    rows: list[list[str]]
    has_decimal_commas: bool

    def records(self) -> list[dict[str, str]]:
        return [dict(zip(self.titles, row, strict=True)) for row in self.rows]


def read_table(path: Path, known: Set[str] = _KNOWN, hint: str = _HINT) -> Table:
    """Read a table without its blank rows and repeated titles, which row numbers do not count.

    The row of titles is the first with two of the `known` ones, and `hint` names them in an error.
    """
    text = _text(path)
    separator, start = _header(path, text, known, hint)
    try:
        lines = csv.reader(io.StringIO(text[start:], newline=None), delimiter=separator)
        header, *body = ([cell.strip() for cell in line] for line in lines if "".join(line).strip())
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}. Check its quotes.") from None
    titles = [_title(cell) for cell in header]
    while not titles[-1]:
        titles.pop()
    if twice := [title for title, count in Counter(titles).items() if title and count > 1]:
        raise UsageError(f"{path} has two columns called {twice[0]}. Rename or remove one.")
    rows = [row for row in body if not _repeats_titles(titles, row)]
    for number, row in enumerate(rows):
        if any(row[len(titles) :]):
            raise UsageError(
                f"Row {number} of {path}, counting from 0, has {len(row)} cells under "
                f"{len(titles)} titles. Put a cell that holds {separator!r} in quotes."
            )
    rows = [(row + [""] * len(titles))[: len(titles)] for row in rows]
    if titles.count("") > 1:  # such columns would overwrite each other in a record
        titles = [title or f"column_{place}" for place, title in enumerate(titles, 1)]
    return Table(titles, rows, _has_decimal_commas(rows, separator))


def _repeats_titles(titles: list[str], row: list[str]) -> bool:
    pairs = zip(titles, row, strict=False)
    return len(row) >= len(titles) and all(_title(cell) == title for title, cell in pairs)


def _text(path: Path) -> str:
    if path.stat().st_size > _LARGEST_BYTES:
        raise UsageError(f"{path} is larger than {_LARGEST_BYTES >> 20} MiB. Split it.")
    content = path.read_bytes()
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise UsageError(f"{path} is a workbook or another binary file. Save it as CSV.")
    return decode_text(content).rstrip("\x1a\0")


def _title(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').strip().lower())


def _header(path: Path, text: str, known: Set[str], hint: str) -> tuple[str, int]:
    """Return the separator and the titles' offset. A caption or Excel's `sep=;` may come first."""
    for line in itertools.islice(re.finditer(r"[^\r\n]*\w[^\r\n]*", text), _MOST_TITLE_LINES):
        # The known titles settle it. CleverCSV's guess is wrong where other titles hold commas.
        for separator in _SEPARATORS:
            if len(known & set(map(_title, line[0].split(separator)))) > 1:
                return separator, line.start()
    raise UsageError(f"{path} has no row of titles such as {hint}.")


def _has_decimal_commas(rows: Sequence[Sequence[str]], separator: str) -> bool:
    """Cells such as `1,5` decide what `1,024` means. Neither pandas nor CleverCSV detects that."""
    cells = Counter(itertools.chain.from_iterable(rows))
    patterns = (re.compile(rf"0{mark}\d+|\d+{mark}(\d\d?|\d{{4,}})") for mark in (",", r"\."))
    commas, points = (sum(n for cell, n in cells.items() if p.fullmatch(cell)) for p in patterns)
    return commas > points or (commas == points and separator == ";")


@functools.lru_cache(maxsize=_REMEMBERED_CELLS)
def number(cell: str, has_decimal_commas: bool) -> float:
    """Parse a number that may have thousands separators, or raise ValueError."""
    decimal, thousands = ",." if has_decimal_commas else ".,"
    text = re.sub(r"[\s'\N{RIGHT SINGLE QUOTATION MARK}]", "", cell)
    if re.fullmatch(rf"[1-9]\d{{0,2}}(\{thousands}\d{{3}})+(\{decimal}\d*)?", text):
        text = text.replace(thousands, "")
    return float(text.replace(",", "."))


def with_decimal_points(table: Table) -> Table:
    """Rewrite numbers with a decimal point and without thousands separators."""

    @functools.cache
    def plain(cell: str) -> str:
        if not _LOCAL_NUMBER.fullmatch(cell) or not (table.has_decimal_commas or "," in cell):
            return cell
        try:
            text = repr(number(cell, table.has_decimal_commas))
        except ValueError:
            return cell
        return text if table.has_decimal_commas and ",0" in cell else text.removesuffix(".0")

    return Table(table.titles, [list(map(plain, row)) for row in table.rows], False)


def as_csv(titles: Sequence[str], records: Iterable[Mapping[str, str]]) -> str:
    """Write CSV. A cell that a spreadsheet would run as a formula gets an apostrophe."""
    out = io.StringIO()
    rows = ([record.get(title, "") for title in titles] for record in records)
    inert = functools.cache(lambda cell: "'" + cell if _FORMULA.match(cell) else cell)
    csv.writer(out, lineterminator="\n").writerows(map(inert, row) for row in (titles, *rows))
    return out.getvalue()


class BadRow(Exception):
    """A row cannot be modelled. The message says why."""


@dataclass(frozen=True)
class Cells:
    record: Mapping[str, str]
    has_decimal_commas: bool = False

    def text(self, title: str) -> str | None:
        cell = self.record.get(title, "")
        return None if cell.lower() in _EMPTY else cell

    def real(self, title: str) -> float | None:
        if (cell := self.text(title)) is None:
            return None
        try:
            value = number(cell, self.has_decimal_commas)
        except ValueError:
            value = math.nan
        if not 0 <= value < _LARGEST:
            raise BadRow(f"{title} is {cell[:40]!r}, which is not a usable number")
        return value

    def size(self, title: str, *, zero_is_none: bool = False) -> int | None:
        value = self.real(title)
        if value is None or (zero_is_none and value == 0):
            return None
        if value < 1 or not value.is_integer():
            raise BadRow(f"{title} is {self.text(title)}, which is not a positive whole number")
        return int(value)

    def flag(self, title: str, default: bool = False) -> bool:
        if (cell := self.text(title)) is None:
            return default
        word = cell.lower().removesuffix(".0").removesuffix(",0")
        if word not in _YES | _NO:
            raise BadRow(f"{title} is {cell[:40]!r}, which is neither 0 nor 1")
        return word in _YES

    def word(self, title: str, options: Mapping[str, str], default: str) -> str:
        """Read one of several words. `options` maps each spelling to its meaning."""
        if (cell := self.text(title)) is None:
            return default
        word = cell.lower().partition(" (")[0]
        if word not in options:
            raise BadRow(f"{title} is {cell[:40]!r}, not {either(options)}")
        return options[word]
