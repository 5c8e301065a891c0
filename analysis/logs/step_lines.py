"""Megatron's `iteration 5/ 100 | name: value | ...` lines: one at a time, or thousands at once."""

import functools
import math
import re
from array import array

from megasweep.analysis.logs.log import TOTAL
from megasweep.analysis.logs.rules import INTEGER, NUMBER
from megasweep.analysis.logs.steps import Row, Steps

AFTER_ITERATION = rf" {{0,12}}({INTEGER})/ {{0,12}}({INTEGER}) \|"
HEAD = re.compile("iteration " + AFTER_ITERATION)

# Primus prints `now/average`.
_FIELD = re.compile(rf" ([^|:]{{1,80}}?):? +({NUMBER})(?:/{NUMBER})? *")
_PLAIN_FIELD = re.compile(rf" ([^|:]{{1,80}}): +{NUMBER} ")
_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d{1,6})?)\] *$")
_NAMES = {
    "elapsed_time_per_iteration_ms": "step_ms",
    "elapsed_time_per_iteration_s": "step_s",
    "learning_rate": "lr",
    "lm_loss": "loss",
    "number_of_nan_iterations": "nan_iterations",
    "number_of_skipped_iterations": "skipped_iterations",
}
_RESERVED = ("", "iteration", "run_id", "timed", TOTAL)
_AUXILIARY_LOSS = re.compile(r"balanc|aux|mtp|^z_|moe")


@functools.lru_cache(maxsize=1024)
def field_name(printed: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", printed.lower()).strip("_")
    return f"logged_{name}" if name in _RESERVED else _NAMES.get(name, name)


def fields(text: str) -> Row:
    """Those that a `|` closes, since anything may be glued to the end of the line."""
    row: Row = {}
    for piece in text.split("|")[:-1]:
        if field := _FIELD.fullmatch(piece):
            row.setdefault(field_name(field[1]), float(field[2]))
    return row


def parse_step(line: str) -> Row | None:
    """`line` starts at the word `iteration`."""
    if not (head := HEAD.match(line)):
        return None
    glued = HEAD.search(line, head.end())
    row = fields(line[head.end() : glued.start() if glued else None])
    if "step_s" in row:
        row.setdefault("step_ms", 1000 * row.pop("step_s"))
    if "loss" not in row and (name := _other_loss(list(row))):
        row["loss"] = row[name]
    if row.get("loss") == 0 and row.get("skipped_iterations"):
        row["loss"] = math.nan  # no step advanced, so it prints 0
    return {"iteration": float(head[1]), TOTAL: float(head[2])} | row


def _other_loss(names: list[str]) -> str | None:
    """A fork's name for its loss, where only one field can be it."""
    losses = [n for n in names if n.endswith("_loss") and not _AUXILIARY_LOSS.search(n)]
    return losses[0] if len(losses) == 1 else None


def stamp(text_before: str) -> str:
    found = _STAMP.search(text_before[-40:])
    return found[1] if found else ""


def read_in_bulk(text: str) -> tuple[list[str], Steps]:
    """The lines that are shaped like a typical one, and the pieces of text between them.

    One pattern with a group for each value keeps the work for each line out of Python. It gives
    what `parse_step` gives, which reads the other lines.
    """
    head = HEAD.search(text, len(text) // 2) or HEAD.search(text)
    line = text[head.end() : head.end() + 4000].partition("\n")[0] if head else ""
    printed = [_PLAIN_FIELD.fullmatch(piece) for piece in line.rstrip().split("|")[:-1]]
    keys = tuple(field[1] for field in printed if field)
    names = ["iteration", TOTAL, *map(field_name, keys)]
    is_plain = len(keys) == len(printed) and len(set(names)) == len(names)
    if not (is_plain and {"loss", "step_ms", "nan_iterations"} <= set(names)):
        return [text], Steps()
    parts, stride = _template(keys).split(text), len(names) + 1
    try:
        steps = Steps({name: _floats(parts[n::stride]) for n, name in enumerate(names, 1)})
    except ValueError:
        return [text], Steps()
    if any(steps["skipped_iterations"]):
        for index, loss in enumerate(steps["loss"]):
            if loss == 0 and steps.value("skipped_iterations", index) > 0:
                steps["loss"][index] = math.nan
    return parts[::stride], steps


@functools.lru_cache(maxsize=64)
def _template(keys: tuple[str, ...]) -> re.Pattern[str]:
    values = "".join(rf" {re.escape(key)}: +([^ ]+) \|" for key in keys)
    return re.compile(rf"{HEAD.pattern}{values}(?= ?\n)")


def _floats(texts: list[str]) -> "array[float]":
    if texts and texts[0] == texts[-1] and texts.count(texts[0]) == len(texts):
        return array("d", [float(texts[0])]) * len(texts)
    return array("d", list(map(float, texts)))
