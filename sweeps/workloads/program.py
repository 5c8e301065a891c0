"""What a run's ranks execute. It is kept with the run as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Program:
    """Either a Python function or a command. Both get RANK, WORLD_SIZE and their kin."""

    entry: str | None = None  # module:function, which each rank calls
    arguments: Mapping[str, Any] = field(default_factory=dict)  # its keywords, as JSON
    path: Sequence[str] = ()  # folders from which modules are imported too
    imports: Sequence[str] = ()  # slow to import, so runs share one process that has them
    needs: Mapping[str, str] = field(default_factory=dict)  # package: how to install it
    command: Sequence[str] = ()
    one_per_node: bool = False  # for a command that starts its node's ranks itself
    patterns: Mapping[str, str] = field(default_factory=dict)  # a column: its regular expression
    train_iters: int | None = None  # the step that its log should reach
    is_timed: bool = False  # short and timed: such runs take turns, and share a Slurm job
    fingerprint: str = ""  # of code or data, so that a change makes a new run

    def __post_init__(self) -> None:
        if bool(self.entry) == bool(self.command):
            raise ValueError("a Program has either an entry or a command")
