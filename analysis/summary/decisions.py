"""Each configuration's result as a whole, and the one to use in each ranking."""

import statistics
from dataclasses import dataclass
from functools import cached_property

from megasweep.analysis.comparing.axes import varying
from megasweep.analysis.comparing.configurations import Configuration, settings_key
from megasweep.analysis.comparing.ranking import Contest, Standing
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.runs.gpus import usable_memory_of
from megasweep.analysis.verdicts.records import Check, Judgement, Verdict
from megasweep.sweeps.spec.budget import JobCost
from megasweep.sweeps.spec.records import Run

DID_NOT_FIT, CRASHED, REFERENCE = "did not fit", "crashed", "reference"
_CLOSE = 1.03  # a wide interval can tie configurations that are far apart
_TRAINED = ("completed", "nan", "diverged")  # to the end, or into the ground


@dataclass(frozen=True, eq=False)
class Entry:
    """A row of the report's first table."""

    configuration: Configuration
    contest: Contest
    standing: Standing | None
    check: Check | None
    usable_gib: float | None

    @property
    def name(self) -> str:
        return self.configuration.name

    @cached_property
    def run(self) -> ComparedRun:
        """The seed to look at first: one that went wrong, or else the first."""
        runs = self.configuration.runs
        blamed = (run for run in self.check.failed_runs if run in runs) if self.check else iter(())
        return next(blamed, None) or next((run for run in runs if not run.completed), runs[0])

    @cached_property
    def outcome(self) -> str | None:
        """Its verdict, unless it failed in a way that says nothing about the model."""
        if self.configuration.did_not_fit:
            return DID_NOT_FIT
        if all(run.status == "pending" for run in self.configuration.runs):
            return None
        if not self.check:
            return REFERENCE if any(run.is_reference for run in self.configuration.runs) else None
        failed, evidence = self.check.failed_runs, self.check.ruling.evidence
        is_wrong = evidence.origin or evidence.departs_at or evidence.method == "own_check"
        has_crashed = failed and not any(run.status in _TRAINED for run in failed)
        return CRASHED if has_crashed and not is_wrong else str(self.check.verdict)

    @property
    def objection(self) -> str | None:
        """Why it must not be used, however fast it is."""
        runs = self.configuration.runs
        if self.check and self.check.verdict == Verdict.FAIL:
            return "crashed" if self.outcome == CRASHED else "fails its verdict"
        if short := sum(run.did_not_fit for run in runs):
            return f"ran out of memory on {short} of {len(runs)} seeds"
        return "did not train on every seed" if self.configuration.untrained else None

    @property
    def final_loss(self) -> float | None:
        losses = [run.final_loss for run in self.configuration.runs if run.final_loss is not None]
        return statistics.fmean(losses) if losses else None

    @property
    def peak_gib(self) -> float | None:
        peak = self.configuration.peak_memory_mb
        return peak and peak / 1024

    @property
    def spare_gib(self) -> float | None:
        return self.usable_gib - self.peak_gib if self.usable_gib and self.peak_gib else None

    @property
    def tokens_per_s_per_gpu(self) -> float | None:
        return self.at_its_speed("tokens_per_s_per_gpu")

    @cached_property
    def job(self) -> JobCost | None:
        """The full job, at the step time of the whole configuration."""
        run, whole = self.configuration.typical, self.configuration.step_ms
        if not (run.job_days and run.gpus and run.step_ms and whole):
            return None
        seconds = 86400 * run.job_days * whole.value / run.step_ms.value
        return JobCost.of(seconds, run.gpus, run.gpu_hour_price)

    def at_its_speed(self, rate: str) -> float | None:
        """Return a seed's rate, such as its MFU, at the step time of the whole configuration."""
        run, whole = self.configuration.typical, self.configuration.step_ms
        value: float | None = getattr(run, rate)
        return value * run.step_ms.value / whole.value if value and run.step_ms and whole else None


@dataclass(frozen=True)
class Decision:
    contest: Contest
    entries: list[Entry]  # the fastest first, and then those without a rank

    @cached_property
    def usable(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.standing and not entry.objection]

    @cached_property
    def choice(self) -> Entry | None:
        """The fastest that may be used, unless a close tie is known to be sound and it is not."""
        ties = (entry for entry in self.usable if _rank(entry) == _rank(self.usable[0]))
        close = [entry for entry in ties if _ms(entry) <= _CLOSE * _ms(self.usable[0])]
        return min(close, key=lambda entry: not _is_sound(entry), default=None)

    @property
    def has_rivals(self) -> bool:
        return bool(self.contest.standings) and len(self.entries) > 1

    @property
    def nothing_fits(self) -> bool:
        return bool(self.entries) and all(entry.outcome == DID_NOT_FIT for entry in self.entries)

    @cached_property
    def training_differences(self) -> list[str]:
        """The settings, such as the learning rate, whose values speed cannot choose among."""
        return varying(entry.configuration.training for entry in self.entries)

    @cached_property
    def differs_only_in_training(self) -> bool:
        ways = {
            (c.first.layout, c.first.variant, settings_key(c.recipe | c.speed_settings))
            for c in (entry.configuration for entry in self.entries)
        }
        return len(ways) == 1 and bool(self.training_differences)

    @property
    def recommended(self) -> Entry | None:
        """The choice, where there was something to choose from by speed."""
        return self.choice if self.has_rivals and not self.differs_only_in_training else None

    @property
    def lowest_loss(self) -> Entry | None:
        """Losses compare only after the same number of steps."""
        ends = {run.last_iteration for entry in self.usable for run in entry.configuration.runs}
        known = (entry for entry in self.usable if len(ends) == 1 and entry.final_loss is not None)
        return min(known, key=lambda entry: entry.final_loss or 0, default=None)

    @property
    def _alternatives(self) -> list[Entry]:
        """Another sweep's run of the choice has its name, and is no alternative to it."""
        return [entry for entry in self.usable if self.choice and entry.name != self.choice.name]

    @property
    def ties(self) -> list[Entry]:
        return [e for e in self._alternatives if _rank(e) == _rank(self.usable[0])]

    @property
    def runner_up(self) -> Entry | None:
        return next((e for e in self._alternatives if _rank(e) > _rank(self.usable[0])), None)

    @property
    def passed_over(self) -> list[Entry]:
        """Those that are faster than the choice, but must not be used."""
        ranked = [entry for entry in self.entries if entry.standing]
        return ranked[: ranked.index(self.usable[0])] if self.usable else ranked

    @property
    def safe_choice(self) -> Entry | None:
        """The fastest that passes or is a reference, if the choice is neither."""
        if not self.choice or _is_sound(self.choice):
            return None
        return next(filter(_is_sound, self.usable), None)

    @cached_property
    def frontier(self) -> list[Entry]:
        """The usable ones that no other beats in both speed and memory, the fastest first."""
        front: list[Entry] = []
        for entry in self.usable:
            if entry.peak_gib and all(entry.peak_gib < (one.peak_gib or 0) for one in front[-1:]):
                front.append(entry)
        return front


def _rank(entry: Entry) -> int:
    assert entry.standing is not None
    return entry.standing.rank


def _ms(entry: Entry) -> float:
    assert entry.standing is not None
    return entry.standing.step_ms.value


def _is_sound(entry: Entry) -> bool:
    return entry.outcome in (Verdict.PASS, REFERENCE)


def decision_in(contest: Contest, judgement: Judgement, planned: dict[str, Run]) -> Decision:
    standings = {standing.configuration: standing for standing in contest.standings}
    others = (c for c in contest.group.configurations if c.first.gpus == contest.gpus)

    def entry(configuration: Configuration) -> Entry:
        checks = (c for run in configuration.runs for c in judgement.by_run.get(run, []))
        gravest = min(checks, key=lambda check: list(Verdict).index(check.verdict), default=None)
        usable = _usable_gib(configuration.typical, planned)
        return Entry(configuration, contest, standings.get(configuration), gravest, usable)

    return Decision(contest, list(map(entry, dict.fromkeys([*standings, *others]))))


def _usable_gib(run: ComparedRun, planned: dict[str, Run]) -> float | None:
    if run.run_id in planned and not run.ran_on_other_gpu:
        return planned[run.run_id].usable_memory_gb
    return usable_memory_of(run.gpu or run.hardware)
