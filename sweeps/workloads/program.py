"""What a run's ranks execute. It is kept with the run as plain data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megasweep.sweeps.errors import choices

_READABLE = (
    *("iteration", "loss", "step_ms", "step_s", "grad_norm", "lr"),
    *("tokens_per_s_per_gpu", "val_loss", "peak_memory_mb"),
)


@dataclass(frozen=True, kw_only=True)
class Program:
    """Either a Python function or a command. Both get RANK, WORLD_SIZE and the like.

    >>> import megasweep
    >>> program = megasweep.Program(entry="sorting_rank:main", arguments={"size": 1000})
    """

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


def checked_patterns(given: Mapping[str, str | None]) -> dict[str, str | None]:
    patterns = {name: text for name, text in given.items() if text is not None}
    for name, text in patterns.items():
        if name not in _READABLE:
            raise ValueError(f"{name} cannot be read. {choices(name, _READABLE)[:-1]}")
        try:
            groups = re.compile(text).groups
        except (re.error, OverflowError) as error:
            raise ValueError(f"{name} is not a regular expression ({error})") from None
        if groups != 1:
            raise ValueError(f"{name} has {groups} groups, and needs one (...) around the number")
    return dict(patterns)
