"""Steps from a log of any form, by regular expressions that the user gives."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping

from megasweep.analysis.logs.launch import Launch, Memory, Validation
from megasweep.analysis.logs.rules import number
from megasweep.analysis.logs.steps import Row, Steps

_LONGEST_LINE = 4000
_LAST_ITERATION = 10**12


def read_by_patterns(launch: Launch, texts: Iterable[str], patterns: Mapping[str, str]) -> None:
    """Replace the launch's steps. What several ranks print for an iteration counts once."""
    rows: dict[int, Row] = {}
    at = 0
    for found in _findings(texts, patterns):
        if 0 <= (stated := found.pop("iteration", math.nan)) < _LAST_ITERATION:
            at = int(stated)
            rows.setdefault(at, {})
        if (loss := found.pop("val_loss", None)) is not None:
            launch.validations.append(Validation(at, "validation", loss, None))
        if (peak := found.pop("peak_memory_mb", None)) is not None:
            launch.memory.append(Memory(at, None, None, peak, None, None))
        if "iteration" not in patterns and found:  # a value that comes again opens the next step
            at += at not in rows or not rows[at].keys().isdisjoint(found)
            rows.setdefault(at, {})
        if at in rows:
            rows[at] = found | rows[at]
    launch.dialect, launch.steps, launch.train_iters = "patterns", Steps(), None
    for iteration in sorted(rows):
        launch.steps.append({"iteration": iteration, **rows[iteration]})
    launch.drop_repeats()


def _findings(texts: Iterable[str], patterns: Mapping[str, str]) -> Iterator[Row]:
    compiled = {}
    for name, pattern in patterns.items():
        with contextlib.suppress(re.error, TypeError):  # a damaged log; the plan has checked them
            compiled[name] = re.compile(pattern)
    for line in (line for text in texts for line in text.splitlines()):
        if not line.startswith("megasweep: ") and (found := _in_line(line, compiled)):
            yield found


def _in_line(line: str, patterns: Mapping[str, re.Pattern[str]]) -> Row:
    texts = {
        name: match[1].replace(",", "").rstrip(".").lower()
        for name, pattern in patterns.items()
        if pattern.groups and (match := pattern.search(line, 0, _LONGEST_LINE)) and match[1]
    }
    found = {name: value for name, text in texts.items() if math.isfinite(value := number(text))}
    if "step_s" in found:
        found["step_ms"] = 1000 * found.pop("step_s")
    if texts.get("loss", "").lstrip("+-") in ("nan", "inf"):
        found["nan_iterations"] = 1
    return found
