"""Sweep Megatron-LM over parallel layouts, and read the results.

>>> import megasweep
>>> len(megasweep.plan("model=gpt_126m", "hardware=h100", "gpus=2").runs)
3

Exports are imported on first use, because ranks import this package where Hydra and pandas
may not exist.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megasweep import moved_modules  # noqa: F401  # importing it makes the released names work
from megasweep.version import __version__ as __version__

if TYPE_CHECKING:
    from megasweep.analysis.runs.frames import Results
    from megasweep.analysis.summary.ranked import load
    from megasweep.analysis.verdicts.parity import assert_parity
    from megasweep.api.planning import Plan, plan
    from megasweep.api.running import run
    from megasweep.api.sweep import Sweep
    from megasweep.sweeps.errors import UsageError
    from megasweep.sweeps.workloads.base import Workload
    from megasweep.sweeps.workloads.program import Program

__all__ = [
    "Plan",
    "Program",
    "Results",
    "Sweep",
    "UsageError",
    "Workload",
    "assert_parity",
    "load",
    "plan",
    "run",
]

# No submodule may have one of these names, since importing it would replace the export.
_HOMES = {
    "plan": "api.planning",
    "Plan": "api.planning",
    "run": "api.running",
    "Sweep": "api.sweep",
    "Program": "sweeps.workloads.program",
    "Workload": "sweeps.workloads.base",
    "Results": "analysis.runs.frames",
    "load": "analysis.summary.ranked",
    "UsageError": "sweeps.errors",
    "assert_parity": "analysis.verdicts.parity",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'megasweep' has no attribute {name!r}")
    return getattr(import_module(f"megasweep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    """List the exports, so that a notebook completes them."""
    return sorted({*globals(), *__all__})
