"""`megasweep plan`."""

from collections import Counter
from collections.abc import Sequence

from megasweep.analysis.formats import count, significant
from megasweep.api import planning
from megasweep.api.request import request_in
from megasweep.commands.shared.arguments import config_parser, parse_config_arguments
from megasweep.commands.shared.full_jobs import job_columns, print_fastest, say_totals
from megasweep.launching.rehearsing import describe_plan
from megasweep.launching.validating import describe
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.planning.skipping import SWITCH
from megasweep.sweeps.spec.naming import rejected_name
from megasweep.sweeps.spec.records import Run
from megasweep.terminal import print_json, print_table, say

_FITS = {"yes": "fits", "borderline": "borderline", "no": "does not fit"}


def main(arguments: list[str]) -> int:
    parser = config_parser(
        "plan",
        "List the runs that `megasweep run` would launch, with their predicted memory and "
        "step time, and the points that it would reject. Nothing is launched or written.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with Megatron's arguments")
    args = parse_config_arguments(parser, arguments)
    planned = planning.Plan(request_in(args))
    if args.json:
        print_json(planned.to_dict())
    else:
        _print_plan(planned.listed, planned.real, planned.fastest_first)
        if planned.rehearsal:
            describe_plan(planned.rehearsal)
    planned.real.require_runs()
    return 0


def _print_runs(runs: list[Run], *, with_predictions: bool) -> None:
    predicted: dict[str, Sequence[object]] = {
        ">memory GiB": [significant(run.pred_peak_mem_gb) for run in runs],
        "fits?": [_FITS.get(run.pred_fits or "") for run in runs],
        ">step s": [significant(run.pred_step_time_s) for run in runs],
        **job_columns(runs),
    }
    columns: dict[str, Sequence[object]] = {
        "id": [run.id for run in runs],
        ">gpus": [run.gpus for run in runs],
        **{title: cells for title, cells in predicted.items() if with_predictions and any(cells)},
        "run": [run.name for run in runs],
    }
    print_table(list(columns), zip(*columns.values(), strict=True))
    say("")


def _print_predicted_totals(planned: Plan) -> None:
    say("The table's figures are predicted, not measured. Memory is that of the fullest rank.")
    for note in planned.prediction_notes:
        say(note)
    tally = Counter(run.pred_fits for run in planned.runs)
    if counts := [f"{words}: {tally[key]:,}" for key, words in _FITS.items() if tally[key]]:
        say(f"{'; '.join(counts).capitalize()}.")
    if tally["no"] and planned.skip_oversized:
        say(f"`megasweep run` skips what does not fit, unless it is given {SWITCH}.")
    say_totals(planned)


def _print_plan(planned: Plan, real: Plan, fastest_first: list[Run]) -> None:
    with_predictions = planned is real  # those for a rehearsal's small runs would mislead
    hardware = ", ".join(sorted({point.hardware for point in (*planned.runs, *planned.rejected)}))
    if planned.runs:
        _print_runs(fastest_first, with_predictions=with_predictions)
    if planned.secrets:
        say(f"Taken for secrets, so neither recorded nor swept: {', '.join(planned.secrets)}\n")
    if planned.rejected:
        say("Rejected:")
        for point in planned.rejected:
            reasons = "".join(f"\n    {reason}" for reason in point.reasons)
            say(f"  {rejected_name(point)} at gpus={point.gpus}{reasons}")
        say("")
    runs, rejected = count(len(planned.runs), "run"), count(len(planned.rejected), "rejected point")
    if with_predictions and any(run.pred_peak_mem_gb for run in planned.runs):
        _print_predicted_totals(planned)
    for note in planning.notes_on(planned.runs):
        say(note)
    describe(real.validation, say)
    if real.validate is not True and any(not run.program for run in real.runs):
        say("Megatron has not validated these runs; validate=true asks it.")
    for warning in planned.warnings:
        say(warning)
    if with_predictions:
        print_fastest(planned)
    left_out = f" filter= left out {planned.filtered:,} more." if planned.filtered else ""
    say(f"{runs} and {rejected}" + f", for hardware={hardware}" * bool(hardware) + f".{left_out}")
