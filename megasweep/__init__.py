"""Sweep Megatron-LM over parallel layouts, and read the results.

Exports are imported on first use, because ranks import this package where Hydra and pandas
may not exist.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megasweep.analysis.frames import Results, load
    from megasweep.analysis.verdicts.parity import assert_parity
    from megasweep.sweeps.errors import UsageError
    from megasweep.sweeps.workloads.base import Workload
    from megasweep.sweeps.workloads.program import Program

__version__ = "0.1.0"
__all__ = ["Program", "Results", "UsageError", "Workload", "assert_parity", "load"]

_HOMES = {
    "Program": "sweeps.workloads.program",
    "Workload": "sweeps.workloads.base",
    "Results": "analysis.frames",
    "load": "analysis.frames",
    "UsageError": "sweeps.errors",
    "assert_parity": "analysis.verdicts.parity",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'megasweep' has no attribute {name!r}")
    return getattr(import_module(f"megasweep.{_HOMES[name]}"), name)
