"""Tab completion, through Hydra's own plugins: `eval "$(megasweep -sc install=bash)"`."""

import argparse
import contextlib
import os
import re
import shlex
from collections.abc import Collection, Sequence
from unittest.mock import patch

from hydra.plugins.completion_plugin import CompletionPlugin

from megasweep.api.request import add_source_flags, request_in
from megasweep.commands.shared.hydra_flags import variables
from megasweep.sweeps.config.compose import first_point
from megasweep.sweeps.config.config_files import config_errors, open_loader
from megasweep.sweeps.config.hydra_internals import App, completions
from megasweep.sweeps.config.hydra_state import own_hydra
from megasweep.sweeps.config.overrides import to_hydra
from megasweep.sweeps.config.secret_guard import without_secret_variables
from megasweep.sweeps.errors import UsageError

_TAKE_OVERRIDES = {
    *("plan", "run", "tune", "demo"),
    *("explain", "export", "doctor", "diagnose", "selftest"),
}
# Hydra's script lets bash expand each suggestion, so one with the shell's syntax is left out.
_PLAIN = re.compile(r"[\w+~./=,:@%-]+")


def main(arguments: Sequence[str], commands: Collection[str]) -> int:
    action, _, shell = "".join(arguments).partition("=")
    with own_hydra():
        plugins = App.get_shell_to_plugin_map(open_loader())
    if action not in ("install", "uninstall", "query") or shell not in plugins:
        raise UsageError(
            f"Give install=SHELL or uninstall=SHELL, for {', '.join(sorted(plugins))}. "
            'In bash: eval "$(megasweep -sc install=bash)"'
        )
    if action == "query":
        line = os.environ.get("COMP_LINE", "")
        line = line[: int(os.environ.get("COMP_POINT") or len(line))]
        with contextlib.suppress(UsageError, SystemExit, ValueError), config_errors(), own_hydra():
            print("\n".join(filter(_PLAIN.fullmatch, _suggestions(line, commands))))
    else:
        _print_script(plugins[shell][0], action)
    return 0


def _print_script(plugin: CompletionPlugin, action: str) -> None:
    with patch("sys.argv", ["megasweep"]):  # under `python -m`, Hydra would complete `python`
        getattr(plugin, action)()


def _suggestions(line: str, commands: Collection[str]) -> list[str]:
    start, _, word = line.rpartition(" ")
    _, *before = shlex.split(start)
    if not before:
        return [command for command in commands if command.startswith(word)]
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    add_source_flags(parser)
    try:
        args, rest = parser.parse_known_args(before[1:])
    except argparse.ArgumentError:  # a flag's folder is being typed, which the shell completes
        return []
    if before[0] not in _TAKE_OVERRIDES or word.startswith("-"):
        return []
    args.overrides = [to_hydra(one) for one in rest if "=" in one and not one.startswith("-")]
    request = request_in(args)
    loader, name = open_loader(request.config_dir), request.config_name
    lines = first_point(loader, request.overrides)
    # After a comma comes one more value of a sweep.
    key, equals, values = word.partition("=")
    done, comma, last = values.rpartition(",")
    found = completions(loader, name, lines, key + equals + last)
    found = [one.replace("=", f"={done}{comma}", 1) for one in found]
    secrets = variables(loader, name, lines) if "env" in key else {}
    return [one for one in found if without_secret_variables(one, secrets) == one]
