"""`megasweep tune`: find the fastest layout of one job, or the settings with the lowest loss."""

import argparse
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from megasweep.commands.shared.arguments import config_parser, parse_config_arguments
from megasweep.terminal import print_json


def main(arguments: list[str]) -> int:
    parser = config_parser(
        "tune",
        "Find the fastest layout of one job with a few short runs, here or on Slurm. Given an "
        "interval, such as 'train.lr=tag(log,interval(1e-4,1e-2))', find the settings with the "
        "lowest loss instead. The budget is tune.max_runs and tune.max_gpu_hours, and the same "
        "command carries on after an interrupt.",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--replay", metavar="TABLE.csv", help="search a table of measurements, and launch nothing"
    )
    args = parse_config_arguments(parser, arguments)
    if args.replay is not None:
        from megasweep.tuning import replay  # after parsing, for a quick --help

        return replay.main(args.replay, args.overrides, args.config_dir, args.json)
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        summary, print_summary, exit_code = _search(args)
    (print_json if args.json else print_summary)(summary)
    return exit_code


def _search(args: argparse.Namespace) -> tuple[dict[str, Any], Callable[[Any], None], int]:
    from megasweep.tuning import session, space, summary, text
    from megasweep.tuning.loss import session as loss_session
    from megasweep.tuning.loss import summary as loss_summary
    from megasweep.tuning.loss import text as loss_text
    from megasweep.tuning.loss.space import loss_space_of

    source = {"config_dir": args.config_dir, "config_name": args.config_name}
    if loss_space := loss_space_of(args.overrides, **source):
        found = loss_session.tune(loss_space)
        return found, loss_text.print_summary, loss_summary.exit_code(found)
    found = session.tune(space.space_of(args.overrides, **source))
    return found, text.print_summary, summary.exit_code(found)
