"""What a log says about one launch of a trainer."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Row = dict[str, float]

_MOST_FIELDS = 200  # garbled lines must not make a column each


def _unknown(length: int) -> "array[float]":
    return array("d", [math.nan]) * length


class Steps:
    def __init__(self, columns: "Mapping[str, array[float]] | None" = None) -> None:
        self.columns = dict(columns or {"iteration": array("d")})

    def __len__(self) -> int:
        return len(self.columns["iteration"])

    def __getitem__(self, name: str) -> "array[float]":
        return self.columns[name] if name in self.columns else _unknown(len(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steps) and self.as_bytes() == other.as_bytes()

    def __repr__(self) -> str:
        return f"Steps({self.columns})"

    def as_bytes(self) -> dict[str, bytes]:
        return {name: column.tobytes() for name, column in self.columns.items()}

    def row(self, index: int) -> Row:
        return {name: column[index] for name, column in self.columns.items()}

    def value(self, name: str, index: int) -> float:
        return self.columns[name][index] if name in self.columns else math.nan

    def append(self, row: Row) -> None:
        self._make_room(row)
        for name, column in self.columns.items():
            column.append(row.get(name, math.nan))

    def update(self, index: int, row: Row) -> None:
        self._make_room(row)
        for name in row.keys() & self.columns.keys():
            self.columns[name][index] = row[name]

    def extend(self, other: "Steps", start: int = 0, stop: int | None = None) -> None:
        self._make_room(other.columns)
        added = (len(other) if stop is None else stop) - start
        for name, column in self.columns.items():
            known = other.columns.get(name)
            column.extend(_unknown(added) if known is None else known[start : start + added])

    def part(self, start: int, stop: int | None = None) -> "Steps":
        return Steps({name: column[start:stop] for name, column in self.columns.items()})

    def drop_empty_fields(self) -> None:
        self.columns = {
            name: column
            for name, column in self.columns.items()
            if name == "iteration" or not all(map(math.isnan, column))
        }

    def _make_room(self, names: Mapping[str, object]) -> None:
        if not names.keys() <= self.columns.keys():
            for name in names:
                if name not in self.columns and len(self.columns) < _MOST_FIELDS:
                    self.columns[name] = _unknown(len(self))


class Validation(NamedTuple):
    iteration: int | None
    split: str  # "validation" or "test"
    loss: float
    ppl: float | None


class Memory(NamedTuple):
    iteration: int | None
    rank: int | None
    allocated_mb: float | None
    max_allocated_mb: float
    reserved_mb: float | None
    max_reserved_mb: float | None


class Timer(NamedTuple):
    iteration: int | None
    timer: str
    rank: int | None
    min_ms: float | None
    max_ms: float


class Problem(NamedTuple):
    """A line that may explain a failure."""

    message: str  # without the launchers' prefixes
    evidence: str  # the log's lines up to this one, unchanged
    steps_before: int
    was_handled: bool = False  # its traceback goes on to another exception
    is_early: bool = False  # it came before the launch's header, and shows no sign of a rank


@dataclass(kw_only=True)
class Launch:
    dialect: str | None = None
    arguments: dict[str, str] = field(default_factory=dict)  # by Megatron's names, in any dialect
    trainer: dict[str, Any] = field(default_factory=dict)  # megasweep's own line, if it is there
    environment: dict[str, str] = field(default_factory=dict)  # versions, and the GPU's name
    audit: dict[str, Any] = field(default_factory=dict)  # the final check that replicas are equal
    steps: Steps = field(default_factory=Steps)
    train_iters: int | None = None  # the iteration that its step lines count up to
    resumed_at: int = 0  # the iteration of the checkpoint that it loaded
    first_stamps: list[str] = field(default_factory=list)  # the times of its first two steps
    saved_at: list[int] = field(default_factory=list)
    observed_at: list[int] = field(default_factory=list)  # steps whose FP8 casts were measured
    validations: list[Validation] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    timers: list[Timer] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    done: bool = False  # the log says that training is over
    pruned: str | None = None  # why its supervisor had it save and end
    workload: dict[str, Any] = field(default_factory=dict)  # the line that opens a program's log
    timing: dict[str, Any] = field(default_factory=dict)  # set if the steps are timed calls
    checks: list[dict[str, Any]] = field(default_factory=list)  # a program's checks of its output
    has_returned: bool = False  # the program came to its end
    unread: str | None = None  # why a program's output could not be read
    recount: str | None = None  # says where the steps start again with other losses

    @property
    def versions(self) -> dict[str, str]:
        about_the_run = ("device", "emulated_recipe", "stand_in_kernels")
        own = {k: str(v) for k, v in self.trainer.items() if v and k not in about_the_run}
        return self.environment | own

    @property
    def last_iteration(self) -> int | None:
        return int(self.steps.value("iteration", -1)) if self.steps else None

    @property
    def has_trained(self) -> bool:
        return bool(self.steps or self.done or self.memory or self.validations)

    def absorb(self, other: "Launch") -> None:
        """Add what another stream of the same launch says. Where both say something, self wins."""
        self.arguments = other.arguments | self.arguments
        self.environment = other.environment | self.environment
        if len(other.steps) > len(self.steps):
            self.steps, self.first_stamps = other.steps, other.first_stamps
        for name, theirs in vars(other).items():
            if name not in ("steps", "first_stamps"):
                ours = getattr(self, name)
                setattr(self, name, ours + theirs if isinstance(ours, list) else ours or theirs)
        self.drop_repeats()

    def drop_repeats(self) -> None:
        # They are compared as text, since one NaN does not equal another.
        self.validations = list({repr(tuple(found)): found for found in self.validations}.values())
        self.memory = list(dict.fromkeys(self.memory))
        self.timers = list(dict.fromkeys(self.timers))
