"""`megasweep.run`: launch what a request asks for, here or on Slurm."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from megasweep.api.request import Folder, Request, Words, requested
from megasweep.launching.launch import launch
from megasweep.launching.rehearsing import rehearse
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.planning.rehearsal import rehearsal_of

if TYPE_CHECKING:
    from megasweep.api.sweep import Sweep


class Started(NamedTuple):
    plan: Plan  # of what was launched
    exit_code: int
    is_queued: bool = False  # Slurm may still have some of its runs


def run(
    *overrides: Words,
    config_dir: Folder | None = None,
    config_name: str | None = None,
    wait: bool | None = None,
) -> "Sweep":
    """Run a sweep, or what is left of it, and return what `load` gives for its folder.

    The overrides are those of `megasweep run`, one in each argument. Bad input raises `UsageError`.
    A run that fails raises nothing: its row has the `status` and the `cause`.

    It returns once every run has ended, on Slurm too. There, `wait=False` returns as soon as the
    runs are submitted, and the result's `wait`, `status` and `cancel` follow them.

    >>> import megasweep
    >>> results = megasweep.run("hardware=cpu", "train.lr=1e-3,1e-2", "out=lr")  # doctest: +SKIP
    >>> results.runs.plot(x="train.lr", y="val_loss", logx=True)  # doctest: +SKIP
    """
    from megasweep.api.sweep import sweep_of  # the command needs no pandas to submit

    with requested(overrides, config_dir, config_name) as request:
        return sweep_of(*start(request, wait=wait, waits_by_default=True))


def start(request: Request, *, wait: bool | None = None, waits_by_default: bool = False) -> Started:
    """Plan and launch. `wait` wins over `launcher.wait`."""
    plan = request.plan()
    plan.require_runs()
    rehearsal = rehearsal_of(plan)
    on_slurm = plan.launcher.name == "slurm" and not rehearsal
    if wait is False and not on_slurm:
        raise UsageError(
            "wait=False needs runs on launcher=slurm. On this machine, call `run` from a thread."
        )
    if rehearsal:
        return Started(rehearsal.plan, rehearse(rehearsal))
    waits = next(
        given for given in (wait, plan.launcher.wait, waits_by_default) if given is not None
    )
    plan = replace(plan, launcher=replace(plan.launcher, wait=waits))
    return Started(plan, launch(plan), on_slurm and not (waits or plan.launcher.dry_run))
