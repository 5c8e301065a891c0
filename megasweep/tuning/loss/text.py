"""The result of a search for loss in the terminal."""

import shlex
from collections import Counter

from megasweep.analysis.formats import abbreviated, count, number, signed_percent
from megasweep.terminal import print_table, say
from megasweep.tuning.budget import Stop
from megasweep.tuning.loss.space import BATCH
from megasweep.tuning.summary import Summary
from megasweep.tuning.text import WHY, hours_text, stop_lines
from megasweep.tuning.trials import Outcome

_WHY = WHY | {Stop.EXHAUSTED: "it finds no untried point that can run"}
_REASONS_SHOWN = 3


def print_summary(summary: Summary) -> None:
    for search in summary["searches"]:
        _print_ranking(search, summary["measure"])
    lines = [*_unranked(summary), *stop_lines(summary["stop"], _WHY), _cost(summary)]
    if BATCH in summary["searched_apart"]:
        lines.append(
            "The batch sizes trained on different numbers of tokens, so each had a search of its "
            "own. train.tokens holds the tokens equal."
        )
    for search in summary["searches"]:
        lines += ["", *_winner(search, summary["measure"])]
    say("\n".join(["", *lines, *[f"\nReport: {summary['report']}"] * bool(summary["report"])]))


def _print_ranking(search: Summary, measure: str) -> None:
    best, rows = search["winner"], []
    for entrant in search["ranking"]:
        seeds, place = len(entrant["losses"]), "best"
        if entrant != best:  # on the seeds that both have
            gap = sum(entrant["losses"]) / sum(best["losses"][:seeds]) - 1
            place = signed_percent(gap) + ", tied" * (entrant in search["ties"])
        rows.append([entrant["name"], number(entrant["loss"], ".4f"), seeds, place])
    if rows:
        say("")
        print_table(["settings", f">{measure}", ">seeds", ""], rows)


def _unranked(summary: Summary) -> list[str]:
    lines = []
    for run in (run for run in summary["runs"] if run["outcome"] != Outcome.FINISHED):
        note = " (not a result)" * (run["outcome"] in (Outcome.LOST, Outcome.UNDER_WAY))
        step = f" at step {run['steps']:,} of {run['train_iters']:,}" * bool(run["steps"])
        again = f" (repeat {run['repeat']})" * bool(run["repeat"])
        lines.append(f"{run['status']}{step}{note}: {run['name']}{again}")
        if run["outcome"] == Outcome.FAILED:
            lines.append(f"  {run['cause'] or 'it logged no loss'}\n  log: {run['log'] or 'none'}")
    if any(run["outcome"] == Outcome.PRUNED for run in summary["runs"]):
        lines.append("With launcher.prune=false, the same command continues the pruned runs.")
    if reasons := Counter(point["reasons"][0] for point in summary["rejected"]):
        lines.append(f"{count(reasons.total(), 'point')} could not run, and cost nothing:")
        lines += [f"  {reason}" for reason, _ in reasons.most_common(_REASONS_SHOWN)]
    return lines


def _cost(summary: Summary) -> str:
    cost, unit = summary["cost"], "process-hours" if summary["device"] == "cpu" else "GPU-hours"
    return (
        f"Cost: {count(cost['runs'], 'run')}, {cost['steps']:,} of their {cost['steps_in_full']:,} "
        f"steps, and a measured {hours_text(cost['gpu_hours'])} {unit}."
    )


def _winner(search: Summary, measure: str) -> list[str]:
    of_task = f" for {search['name']}" * bool(search["name"])
    if not (best := search["winner"]):
        return [f"No best settings{of_task}: no run finished."]
    tokens = abbreviated(best["tokens"] or 0, trimmed=True)
    lines = [
        f"Best settings{of_task}: {shlex.join(best['overrides'])}",
        f"  A {measure} of {best['loss']:.4f} after {tokens} tokens, in run {best['run_ids'][0]}.",
    ]
    if len(best["losses"]) > 1:
        ties = "; ".join(entrant["name"] for entrant in search["ties"]) or "none"
        lines.append(f"  Ties, over {len(best['losses'])} seeds: {ties}.")
    else:
        lines.append("  That is one seed. tune.repeats=3 trains the finalists on more.")
    for key, end in search["edges"].items():
        lines.append(f"  Warning: {key} is at its interval's {end} end. The best may lie beyond.")
    return lines
