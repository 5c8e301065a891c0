"""What a workload is: its settings, its rules, and the program that its ranks run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from megasweep.sweeps.config.environment import Environment
from megasweep.sweeps.rules import LayoutRule, mesh
from megasweep.sweeps.spec.fields import strict
from megasweep.sweeps.spec.layout import STEPS, Layout
from megasweep.sweeps.spec.records import ChartPoint, Job, Run
from megasweep.sweeps.spec.settings import Settings, WorkloadSettings
from megasweep.sweeps.workloads import scope
from megasweep.sweeps.workloads.program import Program

MakeRun = Callable[[Layout, dict[str, Any]], Run]  # from a layout and its predictions


@strict
@dataclass(frozen=True, kw_only=True)
class Workload(WorkloadSettings):
    """Subclass it as a frozen dataclass, whose fields are the settings under `workload.`.

    >>> import dataclasses, megasweep
    >>> @dataclasses.dataclass(frozen=True, kw_only=True)
    ... class Sorting(megasweep.Workload):
    ...     size: int
    ...
    ...     def program(self, s, at):
    ...         return megasweep.Program(entry="sorting_rank:main", arguments={"size": self.size})
    """

    def variants(self) -> Sequence[str]:
        """Return the keys that change how the work is done or timed, and not what is computed."""
        return ()

    def rejections(self, s: Settings, at: Layout) -> Iterable[str]:
        """Yield each reason why this layout cannot run."""
        return ()

    def program(self, s: Settings, at: Layout) -> Program:
        """Return what the ranks of this layout execute."""
        raise NotImplementedError

    def subject(self, s: Settings) -> str:
        """Return the start of a run's name, which is also its `model` column."""
        return s.model.name if scope.touches(self.uses(), "model") else self.name

    def work(self, s: Settings, at: Layout, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return what a run computes. Runs are ranked together only where this is equal."""
        return scope.without(settings, *self.variants(), "env", "image", "parallel", "train.seed")

    def chart_point(
        self, s: Settings, at: Layout, settings: Mapping[str, Any]
    ) -> ChartPoint | None:
        """Return the run's place in a plot of latency against size, and in a table of speed-ups."""
        return None

    # The planner calls only the methods below. Few workloads need to replace them.

    def settled(self, s: Settings) -> Settings:
        """Adjust a point's settings before its layouts are listed."""
        return scope.without_unused_autos(s)

    def setting_reasons(self, s: Settings) -> list[str]:
        """Return the reasons why the point cannot run in any layout."""
        return scope.unused_settings(s)

    def layout_rules(self) -> Mapping[str, Sequence[LayoutRule]]:
        """Return the rules, by the step of `layout.STEPS` after which each is asked."""
        return {"mesh": [mesh.mesh_fills_gpus], STEPS[-1]: [scope.unused_axes, self._rejection]}

    def start(self, s: Settings, environment: Environment) -> Job | None:
        """Return a job that has to complete before the point's runs begin, if there is one."""
        return None

    def run_maker(self, s: Settings, environment: Environment, start: Job | None) -> MakeRun | None:
        """Return a function that makes the point's runs, or None to make them from `program`."""
        return None

    def labels(self, s: Settings) -> dict[str, Any]:
        """Return the columns of a run or a rejected point. Those that do not apply are None."""
        return {
            "workload": self.name,
            "model": self.subject(s),
            "hardware": s.hardware.name,
            "dtype": s.dtype if "dtype" in self.uses() else None,
            "fp8": s.fp8.label,
            "impl": s.impl if "impl" in self.uses() else None,
        }

    def varied(self) -> dict[str, Any]:
        """Return the workload's own settings, by config key."""
        names = (field.name for field in fields(self) if field.name != "name")
        return scope.flat({name: getattr(self, name) for name in names}, "workload.")

    def _rejection(self, s: Settings, at: Layout) -> str | None:
        is_mesh = mesh.mesh_fills_gpus(s, at) is None
        return ("; ".join(self.rejections(s, at)) or None) if is_mesh else None


def workload_of(s: Settings) -> Workload:
    assert isinstance(s.workload, Workload)
    return s.workload
