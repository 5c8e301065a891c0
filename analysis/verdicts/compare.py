"""Judge each run of a new sweep against the same run in an old one."""

from collections.abc import Collection, Iterator

from megasweep.analysis.compared_run import ComparedRun
from megasweep.analysis.comparison import fingerprint
from megasweep.analysis.verdicts import mishaps
from megasweep.analysis.verdicts.changes import changes
from megasweep.analysis.verdicts.configurations import Configuration, configurations
from megasweep.analysis.verdicts.gates import judge_memory, judge_speedup, judge_step_time
from megasweep.analysis.verdicts.losses import judge_loss
from megasweep.analysis.verdicts.matching import Matches, match
from megasweep.analysis.verdicts.patterns import pattern
from megasweep.analysis.verdicts.records import Check, Judgement, Ruling, Verdict
from megasweep.analysis.verdicts.tolerances import Tolerances

GATES = ("loss", "step_time", "memory", "fp8_speedup")
_DID_NOT_FIT = {"oom", "skipped"}


def compare_runs(
    old: list[ComparedRun],
    new: list[ComparedRun],
    tolerances: Tolerances,
    gates: Collection[str] = GATES,
) -> Judgement:
    olds, news = configurations(old), configurations(new)
    matches = match(olds, news)
    matches = {c: matches[c] for c in news if c in matches}
    unfit = [
        c for c in matches if {r.row["status"] for r in c.runs + matches[c].runs} <= _DID_NOT_FIT
    ]
    twins = _twins(list(matches))
    checks = [
        Check(kind, configuration, reference, ruling)
        for configuration, reference in matches.items()
        if configuration not in unfit
        for kind, ruling in _rulings(configuration, matches, twins, tolerances)
        if ruling and (kind in gates or kind == "run")
    ]
    patterns = {g: pattern({c.subject: c.verdict for c in checks if c.kind == g}) for g in GATES}
    taken = set(matches.values())
    return Judgement(
        checks=checks,
        patterns=[f"{gate}: {text}" for gate, text in patterns.items() if text],
        left_out={run: "it fits in memory on neither side" for c in unfit for run in c.runs},
        only_old=[run for c in olds if c not in taken for run in c.runs],
        only_new=[run for c in news if c not in matches for run in c.runs],
        changes=changes(matches),
    )


def _rulings(
    new: Configuration, matches: Matches, twins: Matches, tolerances: Tolerances
) -> Iterator[tuple[str, Ruling | None]]:
    old = matches[new]
    loss = judge_loss(new, old, tolerances)
    if mishaps.faults(new):
        yield "run", loss
        return
    if faults := mishaps.faults(old):
        message = f"The old run is no reference. {faults[0]}"
        yield "run", Ruling(Verdict.INCONCLUSIVE, message, remedy="Renew the old side.")
        return
    yield "loss", loss
    yield "step_time", judge_step_time(new, old, tolerances)
    yield "memory", judge_memory(new, old, tolerances)
    if twin := twins.get(new):
        yield "fp8_speedup", judge_speedup((new, twin), (old, matches[twin]), tolerances)


def _twins(side: list[Configuration]) -> Matches:
    def all_but_fp8(c: Configuration) -> tuple[object, ...]:
        row = c.first.row
        return (
            c.first.layout,
            row["dtype"],
            row["impl"],
            c.generation,
            fingerprint(c.training | c.means),
        )

    plain = {all_but_fp8(c): c for c in side if c.first.row["fp8"] == "none"}
    return {c: plain[all_but_fp8(c)] for c in side if c.first.uses_fp8 and all_but_fp8(c) in plain}
