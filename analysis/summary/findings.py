"""All that the comparisons find, for the report and the exported tables."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from megasweep.analysis.comparing.configurations import configurations, grouped, settings_key
from megasweep.analysis.comparing.groups import Group, compared_runs, groups_of
from megasweep.analysis.comparing.history import History, LevelChange, histories_of
from megasweep.analysis.comparing.latency import Chart, charts_of
from megasweep.analysis.comparing.ranking import (
    Contest,
    Series,
    Standing,
    Twins,
    contests_in,
    scaling_series,
    twins_in,
)
from megasweep.analysis.comparing.tolerances import Tolerances
from megasweep.analysis.notices import NO_DISTRIBUTED_OPTIMIZER, PROFILED_COPY, stand_in_notices
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.runs.frames import Results
from megasweep.analysis.runs.slow_nodes import slow_nodes
from megasweep.analysis.study.ladders import Study
from megasweep.analysis.study.reading import study_if_about_loss
from megasweep.analysis.summary.decisions import Decision, Entry, decision_in
from megasweep.analysis.traces.profiles import Profile, profiles_of
from megasweep.analysis.verdicts.check import check_runs
from megasweep.analysis.verdicts.pairs import paired
from megasweep.analysis.verdicts.records import Judgement
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.naming import find_by_name
from megasweep.sweeps.store.bad_nodes import read_health
from megasweep.sweeps.store.folder import SweepFolder


@dataclass(frozen=True, kw_only=True)
class Findings:
    results: Results
    groups: list[Group]
    contests: list[Contest]
    twins: list[Twins]
    scaling: list[Series]
    baseline: ComparedRun | None
    histories: list[History]
    judgement: Judgement
    study: Study | None = None  # if the runs vary the training, and not only the layout

    @cached_property
    def level_changes(self) -> list[LevelChange]:
        return [change for history in self.histories for change in history.changes]

    @cached_property
    def charts(self) -> list[Chart]:
        return charts_of(self.runs, self.results)

    @cached_property
    def standings(self) -> dict[ComparedRun, Standing]:
        return {s.run: s for contest in self.contests for s in contest.standings}

    @cached_property
    def decisions(self) -> list[Decision]:
        return [decision_in(c, self.judgement, self.results.planned) for c in self.contests]

    @cached_property
    def entries(self) -> list[Entry]:
        entries = [entry for decision in self.decisions for entry in decision.entries]
        if self.study and self.is_only_about_loss:
            places = {run_id: place for place, run_id in enumerate(self.study.settings)}
            entries.sort(key=lambda e: places.get(e.configuration.first.run_id, len(places)))
        return entries

    @property
    def is_only_about_loss(self) -> bool:
        """Whether the runs vary the training, and no two of them compete in speed."""
        races = (d for d in self.decisions if d.has_rivals and not d.differs_only_in_training)
        return self.study is not None and not any(races)

    @cached_property
    def fastest_usable(self) -> list[Entry]:
        """Each ranking's choice, by group and then by number of GPUs."""
        choices = (decision.choice for decision in self.decisions if decision.choice)
        return sorted(choices, key=lambda e: (e.contest.group.number, e.contest.gpus or 0))

    @cached_property
    def runs(self) -> list[ComparedRun]:
        """Every run, by group and number of GPUs, the fastest first."""
        return [
            run
            for contest in self.contests
            for run in dict.fromkeys([*(s.run for s in contest.standings), *contest.runs])
        ]

    @cached_property
    def profiles(self) -> list[Profile]:
        return profiles_of(self.runs, self.results.planned)

    def notices(self, runs: Collection[ComparedRun]) -> list[str]:
        """Return the notices that belong beside a table of these runs."""
        shown = set(runs)
        handicapped = any(c.handicaps_dp and shown.intersection(c.runs) for c in self.contests)
        stand_ins = stand_in_notices(run.stand_in_kernels for run in runs)
        origins = {run.origin for run in runs}
        nodes = [
            text for origin, own in self._about_nodes.items() if origin in origins for text in own
        ]
        copies = any(shown.intersection(c.runs) for g in self.groups for c in g.profiled_copies)
        others = [NO_DISTRIBUTED_OPTIMIZER] * handicapped + [PROFILED_COPY] * copies
        return nodes + stand_ins + others

    @cached_property
    def _about_nodes(self) -> dict[str, list[str]]:
        """The notices of each sweep folder's bad and slow nodes."""
        planned, notices = self.results.planned, {}
        sweeps = grouped((run for run in self.runs if run.run_id in planned), lambda r: r.origin)
        for origin, runs in sweeps.items():
            folder = SweepFolder(Path(origin))
            slow = slow_nodes(folder, [planned[run.run_id] for run in runs])
            notices[origin] = [b.notice for b in read_health(folder).bad] + [s.notice for s in slow]
        return notices


class Ranking(NamedTuple):
    groups: list[Group]
    contests: list[Contest]
    baseline: ComparedRun | None
    histories: list[History]


def rank(runs: list[ComparedRun], baseline: str | None = None) -> Ranking:
    """Rank the runs, and mark those that a later sweep has repeated as past."""
    groups, histories = groups_of(runs), histories_of(runs)
    chosen = None if baseline is None else _baseline(groups, baseline)
    for occasion in (occasion for history in histories for occasion in history.occasions[:-1]):
        for run in occasion.configuration.runs:
            run.is_past = True
    contests = [contest for group in groups for contest in contests_in(group, chosen)]
    return Ranking(groups, contests, chosen, histories)


def examine(
    results: Results,
    baseline: str | None = None,
    tolerances: Tolerances | None = None,
    judge: Callable[[list[ComparedRun]], Judgement] | None = None,
    reference: str | None = None,
    study: Callable[[list[ComparedRun]], Study | None] = study_if_about_loss,
) -> Findings:
    """`judge` replaces the verdicts of `check`."""
    runs = compared_runs(results)
    ranking = rank(runs, baseline)
    check = partial(check_runs, tolerances=tolerances or Tolerances(), reference=reference)
    judgement = judge(runs) if judge else _judged(runs, ranking.histories, check, reference)
    if (studied := study(runs)) and not judge:
        judgement = _without_loners(judgement, studied)
    _set_references(judgement)
    return Findings(
        results=results,
        **ranking._asdict(),
        twins=[twins for group in ranking.groups for twins in twins_in(group)],
        scaling=scaling_series(ranking.groups),
        judgement=judgement,
        study=studied,
    )


def _without_loners(judgement: Judgement, study: Study) -> Judgement:
    """A run that no other was trained like was never meant to agree with one, so has no verdict."""
    trainings = Counter(settings_key(check.subject.training) for check in judgement.checks)
    trainings.update(settings_key(one.training) for one in judgement.references)
    checks = [
        check
        for check in judgement.checks
        if check.reference
        or check.subject.first.run_id not in study.settings
        or check.ruling.evidence.origin
        or trainings[settings_key(check.subject.training)] > 1
    ]
    return replace(judgement, checks=checks, patterns=judgement.patterns * bool(checks))


def _judged(
    runs: list[ComparedRun],
    histories: list[History],
    check: Callable[[list[ComparedRun]], Judgement],
    reference: str | None,
) -> Judgement:
    """Judge the latest runs. One with no other reference is held to the first of its history.

    A run that did not fit says nothing about the model, so it is not judged.
    """
    for run in runs:
        if run.did_not_fit and reference in (run.name, run.run_id):
            raise UsageError(
                f"{reference} did not fit, so it is no reference. Choose one that ran."
            )
    latest = [run for run in runs if not (run.is_past or run.did_not_fit)]
    judgement = check(latest)
    unpaired = (c for c in judgement.checks if not (c.reference or c.subject.has_no_loss))
    alone = {run for one in unpaired for run in one.subject.runs}
    firsts = [
        run
        for history in histories
        if history.occasions[-1].configuration.first in alone
        for run in history.occasions[0].configuration.runs
    ]
    return check([*firsts, *latest]) if firsts else judgement


def _set_references(judgement: Judgement) -> None:
    """Give each run its verdict's reference, so that tables and plots cannot name another."""
    for run in (run for configuration in judgement.references for run in configuration.runs):
        run.reference = run
    for check in judgement.checks:
        if check.reference:
            for pair in paired(check.subject, check.reference):
                pair.run.reference = pair.reference
                if len(pair.iterations):
                    pair.run.differences = pd.Series(np.subtract(*pair.losses), pair.iterations)


def _baseline(groups: list[Group], given: str) -> ComparedRun:
    runs = [run for group in groups for run in group.runs]
    seeded = configurations(run for run in runs if run.seed is not None)
    run = next((c.typical for c in seeded if c.name == given and len(c.runs) > 1), None)
    run = run or runs[find_by_name([(run.run_id, run.name) for run in runs], given)]
    if not run.step_ms:
        raise UsageError(
            f"{run.name} ({run.status}) has no step time to rank, so it cannot be the "
            "baseline. Choose a run that trained and completed."
        )
    return run
