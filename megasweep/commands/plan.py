"""`megasweep plan`."""

from typing import Any

from megasweep.analysis.formats import count
from megasweep.commands.arguments import config_parser
from megasweep.rehearsing import describe_plan, with_stand_ins
from megasweep.sweeps.naming import rejected_name
from megasweep.sweeps.plan import Plan, plan
from megasweep.sweeps.rehearsal import rehearsal_of
from megasweep.terminal import print_json, say


def main(arguments: list[str]) -> int:
    parser = config_parser(
        "plan",
        "List the runs that `megasweep run` would launch, and the points that it "
        "would reject. Nothing is launched or written.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with Megatron's arguments")
    args = parser.parse_intermixed_args(arguments)
    real = plan(args.overrides, config_dir=args.config_dir, config_name=args.config_name)
    rehearsal = rehearsal_of(real)
    planned = rehearsal.plan if rehearsal else real
    if args.json:
        content = _as_json(planned)
        print_json(with_stand_ins(content, rehearsal) if rehearsal else content)
    else:
        _print_plan(planned)
        if rehearsal:
            describe_plan(rehearsal)
    real.require_runs()
    return 0


def _as_json(planned: Plan) -> dict[str, Any]:
    return {
        "out": str(planned.out),
        "runs": [vars(run) | {"fp8_emulated": bool(run.emulated_recipe)} for run in planned.runs],
        "rejected": [vars(point) for point in planned.rejected],
        "filtered": planned.filtered,
        "nearest": planned.nearest,
    }


def _print_plan(planned: Plan) -> None:
    hardware = ", ".join(
        sorted({r.hardware for r in planned.runs} | {p.hardware for p in planned.rejected})
    )
    if planned.runs:
        say(f"{'id':12}  gpus  run")
        say("\n".join(f"{run.id}  {run.gpus:4}  {run.name}" for run in planned.runs) + "\n")
    if planned.secrets:
        say(f"Taken for secrets, so neither recorded nor swept: {', '.join(planned.secrets)}\n")
    if planned.rejected:
        say("Rejected:")
        for point in planned.rejected:
            reasons = "".join(f"\n    {reason}" for reason in point.reasons)
            say(f"  {rejected_name(point)} at gpus={point.gpus}{reasons}")
        say("")
    runs, rejected = count(len(planned.runs), "run"), count(len(planned.rejected), "rejected point")
    for warning in planned.warnings:
        say(warning)
    left_out = f" filter= left out {planned.filtered:,} more." if planned.filtered else ""
    say(f"{runs} and {rejected}" + f", for hardware={hardware}" * bool(hardware) + f".{left_out}")
