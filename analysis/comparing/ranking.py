"""Rank comparable configurations by speed, against their FP8 twins and across GPU counts."""

from dataclasses import dataclass

from megasweep.analysis.comparing.configurations import Configuration, grouped, settings_key
from megasweep.analysis.comparing.groups import Group
from megasweep.analysis.logs.arguments import Arguments
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.runs.timing import Estimate

_Timed = ComparedRun | Configuration
_FSDP = ("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2")
_SHARDING_SETTINGS = (
    "parallel.distributed_optimizer",
    "parallel.fsdp",
    *(f"megatron.args.{f}" for f in _FSDP),
)
_BATCH = "train.global_batch_size"


@dataclass(frozen=True)
class Standing:
    """A run's place in a ranking. The seeds of one configuration share their rank."""

    run: ComparedRun
    configuration: Configuration
    step_ms: Estimate  # the configuration's
    rank: int
    tied: bool  # with another configuration
    baseline: ComparedRun | None  # None where there is nothing to compare with
    baseline_configuration: Configuration

    @property
    def speedup(self) -> Estimate | None:
        return speedup(self.configuration, over=self.baseline and self.baseline_configuration)


@dataclass(frozen=True)
class Contest:
    """The ranking of one group's runs on one number of GPUs."""

    group: Group
    gpus: int | None
    runs: list[ComparedRun]  # including those that cannot be ranked
    standings: list[Standing]

    @property
    def handicaps_dp(self) -> bool:
        """Whether dp > 1 competed on GPUs, but never with its optimizer's state sharded."""
        replicated = [run for run in self.runs if (run.axes["dp"] or 1) > 1]
        is_ranked = bool(self.standings) and len({run.layout for run in self.runs}) > 1
        return is_ranked and bool(replicated) and all(map(_replicates_optimizer, replicated))


def _replicates_optimizer(run: ComparedRun) -> bool:
    """A log counts only if it says that the distributed optimizer is off."""
    logged = Arguments(run.arguments)
    if run.device == "cpu" or run.work is not None or logged.size("zero_stage"):
        return False
    if any(run.settings.get(key) for key in _SHARDING_SETTINGS):
        return False
    is_known = run.is_planned or logged.flag("use_distributed_optimizer") is False
    return is_known and not any(map(logged.flag, ("use_distributed_optimizer", *_FSDP)))


def contests_in(group: Group, baseline: ComparedRun | None = None) -> list[Contest]:
    """Rank the group on each number of GPUs, from the most to the fewest."""
    by_gpus = grouped(group.runs, lambda run: run.gpus)
    rivals = grouped(group.rivals, lambda configuration: configuration.first.gpus)
    chosen = baseline if baseline in group.runs else None
    homes = (c for c in group.configurations if chosen in c.runs)
    home = next(homes, Configuration([chosen])) if chosen else None
    return [
        Contest(group, gpus, by_gpus[gpus], _standings(rivals.get(gpus, []), chosen, home))
        for gpus in sorted(by_gpus, key=lambda gpus: gpus or 0, reverse=True)
    ]


def _standings(
    rivals: list[Configuration], chosen: ComparedRun | None, its_configuration: Configuration | None
) -> list[Standing]:
    """Unless a baseline was chosen, each run's is the simplest configuration on the same seed."""
    times = {c: c.step_ms for c in rivals if c.step_ms}
    timed = {c: [run for run in c.runs if run.step_ms] for c in times}
    baselines: dict[ComparedRun, ComparedRun] = {}
    if sum(map(len, timed.values())) > 1:
        simplest = Configuration(next(iter(timed.values())))
        for c in timed:
            baselines |= dict.fromkeys(c.runs, simplest.typical) | c.paired_with(simplest)
    # A tie needs an overlap with the tier's fastest, or a chain would tie the first with the last.
    tiers: list[list[Configuration]] = []
    for configuration in sorted(times, key=lambda c: times[c].value):
        if tiers and times[configuration].overlaps(times[tiers[-1][0]]):
            tiers[-1].append(configuration)
        else:
            tiers.append([configuration])
    standings, rank = [], 1
    for tier in tiers:
        tied, over = len(tier) > 1, its_configuration or next(iter(times))
        standings += [
            Standing(run, c, times[c], rank, tied, chosen or baselines.get(run), over)
            for c in tier
            for run in timed[c]
        ]
        rank += len(tier)
    return standings


def speedup(subject: _Timed, over: _Timed | None) -> Estimate | None:
    if not (over and over.step_ms and subject.step_ms):
        return None
    return Estimate(1.0) if subject is over else over.step_ms.ratio_to(subject.step_ms)


def fp8_twins(everything: list[Configuration]) -> dict[Configuration, Configuration]:
    """Match each FP8 configuration with the one that differs from it only in having no FP8."""

    def all_but_fp8(c: Configuration, changes: dict[str, bool] | None = None) -> object:
        settings = c.training | c.speed_settings | (changes or {})
        return c.first.layout, c.first.gpus, c.first.dtype, c.first.impl, settings_key(settings)

    plain = grouped((c for c in everything if c.first.fp8 == "none"), all_but_fp8)
    twins = {}
    for fp8 in (c for c in everything if c.first.uses_fp8):
        found = plain.get(all_but_fp8(fp8))
        if not found and "preset" in fp8.settings:  # it omits the overlap for some recipes
            found = plain.get(all_but_fp8(fp8, {"parallel.tp_comm_overlap": True}))
        if found:
            twins[fp8] = max(
                reversed(found),
                key=lambda c: (c.has_completed, bool(c.step_ms), c.generation == fp8.generation),
            )
    return twins


@dataclass(frozen=True)
class Twins:
    """An FP8 run, and its twin's run on the same seed."""

    fp8: ComparedRun
    plain: ComparedRun

    @property
    def speedup(self) -> Estimate | None:
        return speedup(self.fp8, over=self.plain)

    @property
    def tied(self) -> bool:
        ours, theirs = self.fp8.step_ms, self.plain.step_ms
        return bool(ours and theirs and ours.overlaps(theirs))

    @property
    def memory_ratio(self) -> float | None:
        """None if only one of the peaks was read early, since that one is too low."""
        ours, theirs = self.fp8.peak_memory_mb, self.plain.peak_memory_mb
        alike = self.fp8.peak_memory_is_early == self.plain.peak_memory_is_early
        return ours / theirs if alike and ours and theirs else None


def twins_in(group: Group) -> list[Twins]:
    twins = fp8_twins(group.configurations)
    plain = {run: other for c in twins for run, other in c.paired_with(twins[c]).items()}
    return [
        Twins(r, plain[r]) for r in group.runs if r in plain and (r.step_ms or plain[r].step_ms)
    ]


@dataclass(frozen=True)
class Point:
    gpus: int
    run: ComparedRun  # the typical seed of the fastest configuration on that many
    efficiency: float


@dataclass(frozen=True)
class Series:
    kind: str  # "strong" at one global batch; "weak" at one batch for each GPU
    group: Group  # of its first point
    variant: str
    points: list[Point]


def scaling_series(groups: list[Group]) -> list[Series]:
    homes = {c: g for g in groups for c in g.rivals if c.step_ms and c.first.gpus}

    def same_batch_per_gpu(c: Configuration) -> tuple[str, str]:
        work = homes[c].work
        return settings_key(work | {_BATCH: work[_BATCH] / c.first.gpus}), c.first.variant

    families = {
        "strong": grouped(homes, lambda c: (homes[c], c.first.variant)).values(),
        "weak": grouped((c for c in homes if _BATCH in homes[c].work), same_batch_per_gpu).values(),
    }
    series = []
    for kind, members in ((kind, own) for kind, family in families.items() for own in family):
        by_gpus = sorted(grouped(members, lambda c: c.first.gpus or 0).items())
        fastest = {gpus: max(own, key=_samples_per_gpu_ms) for gpus, own in by_gpus}
        fewest = next(iter(fastest.values()))
        points = [
            Point(gpus, c.typical, _samples_per_gpu_ms(c) / _samples_per_gpu_ms(fewest))
            for gpus, c in fastest.items()
        ]
        if len(points) > 1:
            series.append(Series(kind, homes[fewest], fewest.first.variant, points))
    return series


def _samples_per_gpu_ms(c: Configuration) -> float:
    assert c.step_ms is not None
    return float(c.settings.get(_BATCH, 1) / c.step_ms.value / c.first.gpus)
