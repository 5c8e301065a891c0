"""`megasweep run`."""

from megasweep.api.request import request_in
from megasweep.api.running import start
from megasweep.commands.shared.arguments import parse_config_arguments
from megasweep.sweeps.config.hydra_internals import hydra_parser
from megasweep.sweeps.errors import UsageError


def main(arguments: list[str]) -> int:
    parser = hydra_parser()  # whose --help lists the groups and the settings
    parser.prog = "megasweep run"
    parser.usage = "%(prog)s [FLAGS] KEY=VALUE ..."
    args = parse_config_arguments(parser, arguments)
    if args.shell_completion:
        raise UsageError('Install tab completion with: eval "$(megasweep -sc install=bash)"')
    if args.experimental_rerun:
        raise UsageError("There is no --experimental-rerun. Repeat the command, with its out=.")
    return start(request_in(args)).exit_code
