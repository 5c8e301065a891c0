"""Arguments that several commands take."""

import argparse
from typing import TYPE_CHECKING

from megasweep.api.request import add_source_flags, request_in
from megasweep.sweeps.errors import ShownError, UsageError, either
from megasweep.sweeps.files import user_path
from megasweep.sweeps.store.folder import SweepFolder

if TYPE_CHECKING:
    from megasweep.sweeps.planning.plan import Plan

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def folder_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"megasweep {command}", description=description)
    parser.add_argument(
        "folder",
        type=lambda text: SweepFolder(user_path(text)),
        metavar="DIR",
        help="the sweep's out= folder",
    )
    return parser


def config_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"megasweep {command}", description=description)
    add_config_arguments(parser)
    return parser


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="see `megasweep run --help`"
    )
    add_source_flags(parser)
    flag = parser.add_argument_group("to show the config of the first point, and run nothing")
    flag.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="print it")
    flag.add_argument("--resolve", action="store_true", help="with --cfg, fill in interpolations")
    flag.add_argument("--package", "-p", metavar="KEY", help="with --cfg, print only this part")
    flag.add_argument(
        "--info",
        "-i",
        nargs="?",
        const="all",
        choices=_TOPICS,
        metavar="TOPIC",
        help=either(_TOPICS),
    )


def parse_config_arguments(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> argparse.Namespace:
    """Parse, and obey Hydra's flags. Afterwards `config_dir` and `config_name` say it all."""
    args = parser.parse_intermixed_args(arguments)
    request = request_in(args)
    if (args.cfg or args.info) and getattr(args, "json", False):
        raise UsageError("--cfg and --info print Hydra's own text, so they do not go with --json.")
    if args.cfg or args.info or any(getattr(args, flag, False) for flag in ("help", "hydra_help")):
        from megasweep.commands.shared.hydra_flags import show

        show(request, parser, args)
        raise ShownError
    if args.resolve or args.package:
        raise UsageError("--resolve and --package go with --cfg job.")
    args.config_dir, args.config_name, args.config_path = *request[1:], None
    return args


def plan_from(args: argparse.Namespace, overrides: list[str] | None = None) -> "Plan":
    """Plan with the options that a `config_parser` read, and by default with its overrides."""
    request = request_in(args)
    return (request if overrides is None else request._replace(overrides=overrides)).plan()


def add_hardware_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="hardware=NAME",
        help="the GPU of every row; hardware.KEY=VALUE changes one of its settings",
    )
    parser.add_argument("--config-dir", "-cd", help="a folder with your own hardware files")
