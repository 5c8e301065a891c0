"""`megasweep export`."""

import os
import sys

from megasweep.commands.shared.arguments import parse_config_arguments
from megasweep.commands.shared.one_run import choose_run, launcher_of_folder, one_run_parser
from megasweep.launchers.exporting.script import script_for, write_script
from megasweep.sweeps.files import user_path
from megasweep.sweeps.planning.long_jobs import own_minutes, script_warning
from megasweep.sweeps.planning.skipping import shortfall
from megasweep.terminal import say, warn


def main(arguments: list[str]) -> int:
    parser = one_run_parser(
        "export",
        "Write one run as a torchrun or sbatch script that needs no megasweep. "
        "After a sweep folder, launcher.KEY=VALUE changes the settings that it was launched with.",
    )
    parser.add_argument(
        "-o", "--output", type=user_path, metavar="FILE", help="write it here, and do not print it"
    )
    parser.add_argument(
        "--format", choices=["torchrun", "sbatch"], help="by default, sbatch if launcher=slurm"
    )
    args = parse_config_arguments(parser, arguments)
    chosen = choose_run(args, after_folder="launcher")
    chosen.run.require_megatron("export")
    launcher = chosen.plan.launcher if chosen.plan else launcher_of_folder(chosen, args)
    if chosen.run.pred_fits == "no":
        warn(f"megasweep: {chosen.run.name} is {shortfall(chosen.run)}.")
    if args.format != "torchrun" and (late := script_warning(own_minutes(chosen.run), launcher)):
        warn(f"megasweep: {late}.")
    if args.output:
        write_script(args.output, chosen.folder, chosen.run, chosen.start, launcher, args.format)
        say(f"Wrote {chosen.run.name} to {args.output}")
    else:
        text = script_for(chosen.folder, chosen.run, chosen.start, launcher, args.format)
        sys.stdout.buffer.write(os.fsencode(text))
    return 0
