"""Notice a run that has stopped making progress."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from megasweep.analysis.logs.reader import logged_iteration
from megasweep.sweeps.megatron.profiler_flags import last_profiled_step
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.spec.settings import Launcher

_LONGEST_POLL_S = 5


@dataclass(frozen=True, kw_only=True)
class Patience:
    """How long a run may go without progress before it counts as hung."""

    factor: float
    least_s: float
    startup_s: float
    log_interval: int
    pause_intervals: tuple[int, ...]  # at multiples of these, Megatron evaluates, saves or ends
    eval_iters: int
    follows_steps: bool = True  # if not, any output is progress, and silence may last startup_s
    profiled_steps: int = 0  # within so many of a launch's first steps, a trace is written


def patience_for(job: Job, launcher: Launcher) -> Patience | None:
    def number(flag: str) -> int:
        return int(value) if (value := job.flag(flag) or "").isdecimal() else 0

    if launcher.hang_factor is None:
        return None
    # A run that is given --train-samples has no --train-iters.
    last = job.settings.get("train.train_iters") if isinstance(job, Run) else None
    pauses = number("--eval-interval"), number("--save-interval"), number("--train-iters") or last
    return Patience(
        factor=launcher.hang_factor,
        least_s=60 * launcher.hang_min,
        startup_s=60 * launcher.startup_min,
        log_interval=number("--log-interval") or 1,
        pause_intervals=tuple(filter(None, pauses)),
        eval_iters=number("--eval-iters"),
        follows_steps=not job.program,
        profiled_steps=last_profiled_step(job) or 0,
    )


class Watchdog:
    """Only a new iteration is progress: a hung job may well go on printing warnings."""

    def __init__(self, patience: Patience, clock: Callable[[], float] = time.monotonic) -> None:
        self._patience, self._clock = patience, clock
        self._iteration: int | None = None
        self._steps_seen = 0
        self._since = self._asked = clock()
        self._step_times: deque[float] = deque(maxlen=9)

    def see(self, output: str) -> None:
        if not self._patience.follows_steps:
            self._since = self._clock()
            return
        iteration = logged_iteration(output)
        if iteration is None or (self._iteration is not None and iteration <= self._iteration):
            return
        if self._iteration is not None:
            self._steps_seen += iteration - self._iteration
            self._step_times.append((self._clock() - self._since) / (iteration - self._iteration))
        self._iteration, self._since = iteration, self._clock()

    def complaint(self) -> str | None:
        """Say why the run counts as hung, if it does. A long gap between calls is a suspension."""
        now = self._clock()
        if (unwatched := now - max(self._asked, self._since)) > _LONGEST_POLL_S:
            self._since += unwatched
        self._asked = now
        if (silence := now - self._since) <= self._allowance():
            return None
        if not self._patience.follows_steps:
            return f"no output for {silence:.0f} s"
        where = "start-up" if self._iteration is None else f"iteration {self._iteration}"
        return f"no progress for {silence:.0f} s after {where}"

    def _allowance(self) -> float:
        patience = self._patience
        if self._iteration is None or not self._step_times:
            return patience.startup_s * (1 if self._iteration is None else patience.log_interval)
        step_s = sorted(self._step_times)[len(self._step_times) // 2]
        usual = max(patience.least_s, patience.factor * step_s * patience.log_interval)
        before_next_line = range(self._iteration, self._iteration + patience.log_interval)
        if any(n % every == 0 for every in patience.pause_intervals for n in before_next_line):
            return max(usual, patience.startup_s) + 2 * patience.eval_iters * step_s
        is_profiling = self._steps_seen < patience.profiled_steps
        return max(usual, patience.startup_s) if is_profiling else usual
