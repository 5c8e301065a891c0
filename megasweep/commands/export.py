"""`megasweep export`."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Sequence

from megasweep.commands.shared.arguments import parse_config_arguments, plan_from
from megasweep.commands.shared.one_run import Chosen, choose_run, key_of, one_run_parser
from megasweep.launchers.exporting.script import script_for, write_script
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.planning.skipping import shortfall
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.saved_launcher import saved_launcher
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
    launcher = chosen.plan.launcher if chosen.plan else _launcher_of_folder(chosen, args)
    if chosen.run.pred_fits == "no":
        warn(f"megasweep: {chosen.run.name} is {shortfall(chosen.run)}.")
    if args.output:
        write_script(args.output, chosen.folder, chosen.run, chosen.start, launcher, args.format)
        say(f"Wrote {chosen.run.name} to {args.output}")
    else:
        text = script_for(chosen.folder, chosen.run, chosen.start, launcher, args.format)
        sys.stdout.buffer.write(os.fsencode(text))
    return 0


def _launcher_of_folder(chosen: Chosen, args: argparse.Namespace) -> Launcher:
    """`launcher=NAME` replaces the folder's launcher, and `launcher.KEY=VALUE` changes it."""

    def composed(overrides: Sequence[str]) -> Launcher:
        return plan_from(args, ["hardware=cpu", *overrides]).launcher

    paths = [key_of(override) for override in chosen.overrides]
    if ["launcher"] in paths:
        return composed(chosen.overrides)
    saved = saved_launcher(chosen.folder, defaults=composed([]))
    given = composed([f"launcher={saved.name}", *chosen.overrides])
    changes = {key: getattr(given, key) for _, key, *_ in paths}
    changes |= {key: getattr(saved, key) | changes[key] for _, key, *inner in paths if inner}
    try:
        return dataclasses.replace(saved, **changes)
    except ValueError as error:
        raise UsageError(f"launcher: {error}.") from None
