"""How a sweep ends in the terminal: the results, each failure's cause and log, and the report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from megasweep.analysis.formats import number, significant, size_text
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.store.attempts import Status
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.terminal import print_table, say

if TYPE_CHECKING:
    from megasweep.analysis.comparing.latency import Chart, Speedup
    from megasweep.analysis.runs.compared_run import ComparedRun

_SKIPS_SHOWN = 5


def conclude(folder: SweepFolder, runs: Sequence[Run]) -> int:
    """Print the results and write the report. Return 1 if a run failed or diverged."""
    # Imported here, since pandas and matplotlib take a second.
    from megasweep.analysis.report import write_report
    from megasweep.analysis.runs.frames import load
    from megasweep.analysis.summary.findings import examine
    from megasweep.launching.best_settings import print_study

    findings = examine(load(folder.root, progress=True))
    by_id = {run.run_id: run for run in findings.runs}
    ours = [by_id[planned.id] for planned in runs]
    device = "CPU " if any(run.device == "cpu" for run in ours) else ""
    if trainings := [run for run in ours if not run.is_call]:
        _print_trainings(trainings, device)
    if calls := [run for run in ours if run.is_call]:
        _print_calls(calls, device)
    _say_speedups(findings.charts, ours)
    for notice in findings.notices(ours):
        say(f"\n{notice}")
    _say_skipped([run for run in ours if run.was_skipped])
    failed = [run for run in ours if not (run.completed or run.was_skipped)]
    for run in failed:
        say(f"\n{run.name}: {run.status}: {run.cause or 'not started'}")
        if run.source:
            say(f"  log: {run.source}")
    for run in (run for run in ours if run.differs_from_plan):
        say(f"\n{run.name} did not run as planned: {run.differs_from_plan}")
    judgement = findings.judgement
    if findings.study:
        print_study(findings.study)
    has_several = sum(not run.was_skipped for run in findings.runs) > 1
    if (has_several or calls) and (judgement.checks or not findings.study):
        question = "Right output?" if judgement.is_about_outputs else "Same model?"
        say(f"\n{question} {judgement.tally}; `megasweep check` has the evidence.")
        for text in judgement.patterns:
            say(f"  {text}")
    write_report(findings, folder.report_path, folder.root.name)
    say(f"\nReport: {folder.report_path}")
    return 1 if any(run.status != Status.PRUNED for run in failed) else 0


def _print_trainings(runs: Sequence["ComparedRun"], device: str) -> None:
    job = {">full job, days": "job_days", ">GPU-hours": "job_gpu_hours", ">cost": "job_cost"}
    long_ones = [run for run in runs if run.has_full_job]
    job = {k: v for k, v in job.items() if any(getattr(r, v) is not None for r in long_ones)}
    say("")
    print_table(
        ["run", "status", ">loss", ">val loss", f">{device}step ms", *job, ">loss gap"],
        (
            [
                run.name,
                run.status,
                number(run.final_loss, ".5f"),
                number(run.val_loss, ".5f"),
                number(run.step_ms_median, "ms"),
                *(significant(getattr(run, name)) for name in job.values()),
                "reference" if run.is_reference else number(run.largest_gap, ".1e"),
            ]
            for run in runs
        ),
    )


def _print_calls(runs: Sequence["ComparedRun"], device: str) -> None:
    say("")
    print_table(
        ["run", "status", f">{device}median ms", ">p99 ms", ">first call ms", "own checks"],
        (
            [
                run.name,
                run.status,
                number(run.step_ms_median, "ms"),
                number(run.step_ms_p99, "ms"),
                number(run.first_call_ms, "ms"),
                run.checks and ("pass" if all(c["passed"] for c in run.checks) else "fail"),
            ]
            for run in runs
        ),
    )


def _say_skipped(runs: Sequence["ComparedRun"]) -> None:
    if runs:
        say("".join(f"\n{run.name}: skipped: {run.cause}" for run in runs[:_SKIPS_SHOWN]))
    if len(runs) > _SKIPS_SHOWN:
        say(f"{len(runs) - _SKIPS_SHOWN:,} more were skipped; `megasweep status` says why.")


def _say_speedups(charts: Sequence["Chart"], runs: Sequence["ComparedRun"]) -> None:
    """Print only the charts that hold one of `runs`, since the folder may have older ones."""
    ours = set(runs)
    for chart in (chart for chart in charts if chart.speedups and ours.intersection(chart.runs)):
        say(f"\n{chart.title}: speed-up over {chart.baseline}")
        unit = "CPU ms" if chart.on_cpu else "ms"
        titles = [f">{chart.size_name}", "variant", f">{unit}", ">baseline's", ">speed-up"]
        first = 0 if chart.size_name else 1
        print_table(
            [*titles, "95% interval", "result"][first:],
            (_speedup_cells(speedup)[first:] for speedup in chart.speedups),
        )


def _speedup_cells(speedup: "Speedup") -> list[str]:
    ratio, times = speedup.ratio, (c and c.step_ms for c in (speedup.own, speedup.baseline))
    return [
        size_text(speedup.size),
        speedup.variant,
        *(significant(time.value) if time else "" for time in times),
        significant(ratio.value) if ratio else "",
        f"{significant(ratio.low)} to {significant(ratio.high)}" if ratio and ratio.high else "",
        speedup.remark,
    ]
