"""The result of a search in the terminal."""

import shlex

from megasweep.analysis.formats import (
    abbreviated,
    count,
    number,
    percent,
    signed_percent,
    significant,
)
from megasweep.analysis.notices import STAND_IN_KERNELS
from megasweep.sweeps.spec.budget import LONG_DAYS
from megasweep.sweeps.store.attempts import lacked_host_memory
from megasweep.terminal import print_table, say
from megasweep.tuning.budget import Stop
from megasweep.tuning.summary import Summary
from megasweep.tuning.trials import Outcome

WHY = {
    Stop.SETTLED: "no untried layout is likely to be faster",
    Stop.EXHAUSTED: "every layout has been tried",
    Stop.NOTHING_FITS: "no untried layout is predicted to fit. Try more GPUs",
    Stop.MAX_RUNS: "tune.max_runs allows no more. Raise it, and the same command carries on",
    Stop.MAX_GPU_HOURS: (
        "one more run would not fit into tune.max_gpu_hours. Raise it, and the same command "
        "carries on"
    ),
    Stop.SETUP_ERROR: "its runs cannot get going. Mend this, and the same command carries on",
    Stop.CANCELLED: "a run was cancelled. The same command carries on",
}


def print_summary(summary: Summary) -> None:
    say("")
    if summary["winner"]:
        _print_ranking(summary)
    if summary["stand_in_kernels"]:
        say(STAND_IN_KERNELS)
    if gpu := summary["other_gpu"]:
        say(f"These ran on {gpu}, not {summary['hardware']}, for which the search was planned.")
    for run in summary["runs"]:
        if run["outcome"] != Outcome.TIMED:
            note = " (not a result)" * (run["outcome"] in (Outcome.LOST, Outcome.UNDER_WAY))
            if run["outcome"] == Outcome.OTHER_GPU:
                note = f" on {run['gpu']} (not ranked with the others; see launcher.gpu_type)"
            say(f"{run['status']}{note}: {run['name']}")
            if run["outcome"] == Outcome.FAILED or lacked_host_memory(run["status"], run["cause"]):
                say(f"  {run['cause'] or 'it logged no step time'}\n  log: {run['log'] or 'none'}")
    lines = [*_winner(summary), *stop_lines(summary["stop"], WHY), _cost(summary)]
    if summary["winner"]:
        lines += _parity(summary["parity"])
    files = {"Report": summary["report"], "The winner's script, at full length": summary["script"]}
    say("\n".join(["", *lines, *(f"{what}: {path}" for what, path in files.items() if path)]))
    if summary["script_warning"]:
        say(f"Warning: {summary['script_warning']}.")


def _print_ranking(summary: Summary) -> None:
    best, tied = summary["winner"], [entrant["name"] for entrant in summary["ties"]]
    rows, columns = [], _job_columns(best)
    for entrant in summary["ranking"]:
        name, step_ms = entrant["name"], entrant["step_ms"]
        behind = signed_percent(step_ms / best["step_ms"] - 1) + ", tied" * (name in tied)
        place = "winner" if entrant == best else behind
        job = [significant(entrant[key]) for key in columns]
        rows.append([name, number(step_ms, ",.1f"), *job, len(entrant["run_ids"]), place])
    step = ">measured CPU step ms" if summary["device"] == "cpu" else ">measured step ms"
    print_table(["layout", step, *columns.values(), ">runs", ""], rows)


def _job_columns(winner: Summary) -> dict[str, str]:
    if winner["job_cost"] is None and winner["job_days"] < LONG_DAYS:
        return {}
    titles = {"job_days": ">full job, days", "job_gpu_hours": ">GPU-hours", "job_cost": ">cost"}
    return {key: title for key, title in titles.items() if winner[key] is not None}


def _full_job(summary: Summary) -> list[str]:
    winner, unit = summary["winner"], "process" if summary["device"] == "cpu" else "GPU"
    if not _job_columns(winner):
        return []
    cost = significant(winner["job_cost"])
    return [
        f"The full job of {abbreviated(summary['job_tokens'], trimmed=True)} tokens: "
        f"{significant(winner['job_days'])} days and {significant(winner['job_gpu_hours'])} "
        f"{unit}-hours{f', costing {cost},' * bool(cost)} at the measured step time, without "
        "start-up, evaluation and saving."
    ]


def _winner(summary: Summary) -> list[str]:
    if not (winner := summary["winner"]):
        return ["No winner: no layout was timed."]
    basis = "No layout was repeated, so this rests on the steps of single runs."
    if summary["run_spread"] is not None:
        basis = f"Runs of one layout differ by {percent(summary['run_spread'])}, as measured."
    ties = "; ".join(entrant["name"] for entrant in summary["ties"]) or "none"
    on_cpu = ["  These are CPU times. They say nothing about which layout is fastest on GPUs."]
    return [
        f"Winner: {winner['name']}",
        f"  {shlex.join(winner['overrides'])}",
        *on_cpu * (summary["device"] == "cpu"),
        f"Ties: {ties}. {basis}",
        _memory(summary["memory"]),
        *_full_job(summary),
    ]


def _memory(memory: Summary) -> str:
    peak = f"Memory: a {memory['source']} peak of {memory['peak_gib']:.3g} GiB on the fullest rank"
    if memory["headroom_gib"] is None:
        return f"{peak}. The headroom is unknown without hardware.memory_gb."
    return (
        f"{peak}, which leaves a headroom of {memory['headroom_gib']:.1f} of the "
        f"{memory['capacity_gib']:.1f} GiB that torch can allocate."
    )


def stop_lines(stop: Summary, why: dict[Stop, str]) -> list[str]:
    lines = [f"Stopped because {why[stop['reason']]}."]
    if stop["cause"]:
        return [*lines, f"  {stop['cause']}", f"  log: {stop['log'] or 'none'}"]
    if chance := round(stop.get("chance_of_better") or 0, 3):
        lines.append(
            f"  The likeliest untried one has a predicted {percent(chance)} chance to win."
        )
    if missing := stop["missing_repeats"]:
        lines.append(f"  The budget left out {count(missing, 'repeat')} of the finalists.")
    return lines


def _cost(summary: Summary) -> str:
    cost, unit = summary["cost"], "process-hours" if summary["device"] == "cpu" else "GPU-hours"
    grid = f"The full grid is {count(cost['layouts'], 'run')}"
    if hours := cost["full_grid_gpu_hours_predicted"]:
        grid += f", or a predicted {hours_text(hours)} {unit} at the same cost for each"
    tried = f"{count(cost['runs'], 'run')} of {count(cost['layouts_tried'], 'layout')}"
    return f"Cost: {tried}, and a measured {hours_text(cost['gpu_hours'])} {unit}. {grid}."


def hours_text(hours: float) -> str:
    return number(hours, ",.0f" if hours >= 10 else ".2g")


def _parity(parity: Summary) -> list[str]:
    checks = [check for check in parity["checks"] if check["reference"]]
    if not checks:
        return [f"Parity: {parity['verdict']}, with no second layout to compare."]
    lines = [f"Parity: {parity['verdict']}, against {parity['reference']}"]
    lines += [f"  {check['verdict']}: {check['name']}: {check['message']}" for check in checks]
    if not parity["shared_start"]:
        lines.append("  The runs had no shared starting checkpoint, which parity=true gives them.")
    if parity["verdict"] == "inconclusive":
        remedies = dict.fromkeys(check["remedy"] for check in checks if check["remedy"])
        lines += [f"  To settle it: {r.replace('repeats=', 'tune.repeats=')}" for r in remedies]
    if parity["verdict"] == "fail":
        lines.append("  These do not all train the same model. Find out why before using one.")
    return lines
