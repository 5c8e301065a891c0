"""A workload of your own: its settings, its rules, and what its ranks run."""

from dataclasses import dataclass
from typing import Literal

from megasweep import Program, Workload


@dataclass(frozen=True, kw_only=True)
class Sorting(Workload):
    size: int
    method: Literal["builtin", "heap"]

    def variants(self):
        return ["workload.method"]  # the same work, so these runs are ranked against each other

    def rejections(self, settings, layout):
        if self.size < 2:
            yield f"size={self.size} leaves nothing to sort; it should be at least 2"

    def program(self, settings, layout):
        arguments = {"size": self.size, "method": self.method, "seed": settings.train.seed}
        return Program(entry="sorting_rank:main", arguments=arguments, is_timed=True)
