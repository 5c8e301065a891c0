"""What a study knows of one run, whether it comes from a sweep, a log or a row of a table."""

from dataclasses import dataclass, field
from typing import Any

FINISHED, DIVERGED = "finished", "diverged"


@dataclass(frozen=True, kw_only=True, eq=False)
class Point:
    name: str
    params: float
    tokens: float  # the budget, even if the run ended early
    lr: float | None = None
    batch: float | None = None  # in sequences
    loss: float | None = None  # only a finished run has one
    outcome: str = FINISHED  # or a status, such as pruned
    others: dict[str, Any] = field(default_factory=dict)  # the rest of its training settings
    token_slack: float = 0  # the share by which an equal budget may differ, from rounding
    run_id: str | None = None


@dataclass(frozen=True, kw_only=True)
class Series:
    """Points whose losses are on one scale: the same data, tokenizer, sequence and measure."""

    points: list[Point]
    measure: str
    label: str = ""  # what sets it apart from the other series
    is_mock: bool = False
