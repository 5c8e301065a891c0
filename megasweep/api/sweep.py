"""What `megasweep.run` returns: the results so far, and the means to follow the runs."""

import math
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from megasweep.analysis.runs import frames
from megasweep.analysis.runs.setting_columns import typed_frame
from megasweep.analysis.summary.ranked import load
from megasweep.launching import following
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.sweeps.store.states import survey


@dataclass(frozen=True, kw_only=True, repr=False)
class Sweep(frames.Results):
    """The `Results` of a sweep folder, as they were when this was returned.

    >>> sweep = megasweep.run("launcher=slurm", "hardware=h100", wait=False)  # doctest: +SKIP
    >>> results = sweep.wait(timeout=3600)  # doctest: +SKIP
    """

    out: Path  # the sweep folder
    exit_code: int | None  # what `megasweep run` would exit with; None until `wait` has returned
    run_ids: Collection[str]  # of this call, since the folder may hold earlier runs too

    def wait(self, timeout: float | None = None) -> "Sweep":
        """Wait until every run has ended, write the report, and return the final results.

        After `timeout` seconds it raises `TimeoutError`. Neither that nor Ctrl-C stops a job.

        >>> sweep.wait().runs["status"].value_counts()  # doctest: +SKIP
        """
        if self.exit_code is not None:
            return self
        exit_code = following.wait_for(self._folder, self._runs, sleep=self._sleeper(timeout))
        return Sweep(
            **vars(load(self.out)), out=self.out, exit_code=exit_code, run_ids=self.run_ids
        )

    def done(self) -> bool:
        """Return whether nothing more will happen to the runs, without waiting.

        >>> sweep.done()  # doctest: +SKIP
        False
        """
        try:
            if self.exit_code is None:
                list(following.watch(self._folder, self._runs, self._sleeper(0)))
        except TimeoutError:
            return False
        return True

    def status(self) -> pd.DataFrame:
        """Return where each run stands now, in the fields of `megasweep status --json`.

        >>> sweep.status()[["name", "status", "last_iteration", "loss"]]  # doctest: +SKIP
        """
        found = survey(self._folder, self._folder.read())
        found.require_slurm()
        rows = [following.status_row(run, found.states[run.id]) for run in self._runs]
        return typed_frame([row | {"status": str(row["status"])} for row in rows], rows[0])

    def cancel(self, *runs: str) -> None:
        """Cancel the runs with these names or ids, or else all in the folder. Results are kept.

        >>> sweep.cancel("gpt_tiny_dp1_tp2_pp1_bf16_te")  # doctest: +SKIP
        """
        following.cancel(self._folder, runs)

    @property
    def _folder(self) -> SweepFolder:
        return SweepFolder(self.out)

    @property
    def _runs(self) -> list[Run]:
        return [run for run in self._folder.read().runs if run.id in self.run_ids]

    def _sleeper(self, timeout: float | None) -> Callable[[float], None]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def sleep(pause: float) -> None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"The runs in {self.out} have not ended, and they go on.")
            time.sleep(min(pause, left))

        return sleep


def sweep_of(plan: Plan, exit_code: int, is_queued: bool) -> Sweep:
    if plan.launcher.dry_run:
        results = _never_launched(plan)
    elif exit_code and not SweepFolder(plan.out).exists():
        raise UsageError("No run could be rehearsed, for the reasons that were printed.")
    else:
        results = load(plan.out)
    ours = frozenset(run.id for run in plan.runs).intersection(results.planned)
    code = None if is_queued else exit_code
    return Sweep(**vars(results), out=plan.out, exit_code=code, run_ids=ours)


def _never_launched(plan: Plan) -> frames.Results:
    """A dry run writes no sweep folder, so its runs are read from one that stands in for it."""
    with tempfile.TemporaryDirectory(prefix="megasweep-") as folder:
        SweepFolder(Path(folder)).add(plan.manifest)
        results = load(folder)
    return replace(results, runs=results.runs.assign(origin=str(plan.out), rerun_command=None))
