"""The search for a layout, as the loop sees it."""

from collections.abc import Sequence

from megasweep.launching.backends import Backend
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.store.folder import Manifest, SweepFolder
from megasweep.tuning.loop import Loop
from megasweep.tuning.policy import Policy
from megasweep.tuning.screening import Screen
from megasweep.tuning.space import Space
from megasweep.tuning.trials import Key, Outcome, Trial, TrialReader, Trials

_MOST_CHECKED_AHEAD = 250


class Tuner(Loop[Policy]):
    def __init__(
        self, space: Space, backend: Backend, lock: int, screen: Screen | None = None
    ) -> None:
        self._space, self._reader = space, TrialReader(space)
        self._screen, self._refusals_saved = screen or Screen(space), 0
        # Local runs on other GPUs would still share the host, its links and its power.
        at_once = 1 if space.job.launcher.name == "local" else space.job.tune.parallel
        super().__init__(space.job, SweepFolder(space.out), backend, lock, at_once)

    def _trials(self) -> Trials:
        return self._reader.read()

    def _policy(self, trials: Trials, again: list[Key]) -> Policy:
        return Policy(self._space, trials, again, self._screen.refused.keys())

    def _pass_screen(self, keys: Sequence[Key], policy: Policy, trials: Trials) -> bool:
        """After a refusal, check the layouts that may come next too."""
        screen, timed = self._screen, {trial.key.option for trial in trials.that(Outcome.TIMED)}
        screen.check(key.option for key in keys if key.option not in timed)
        has_passed = not any(key.option in screen.refused for key in keys)
        if not has_passed:
            ahead = policy.likely_options(min(len(screen.refused), _MOST_CHECKED_AHEAD))
            screen.check(option for option in ahead if option not in timed)
        if len(screen.refused) > self._refusals_saved:
            self._folder.add(Manifest(runs=[], starts=[], rejected=[*screen.refused.values()]))
            self._refusals_saved = len(screen.refused)
        return has_passed

    def _plan(self, key: Key) -> Plan:
        return self._space.short_plan(*key)

    def _option_name(self, option: int) -> str:
        return self._space.options[option].name

    def _result(self, trial: Trial) -> str | None:
        unit = "ms a CPU step" if trial.run.device == "cpu" else "ms a step"
        return f"{1000 * trial.seconds:,.1f} {unit}" if trial.seconds else None
