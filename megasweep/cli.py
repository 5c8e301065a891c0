"""The `megasweep` command. It imports a subcommand only to run it, so that help is instant."""

import io
import keyword
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr
from importlib import import_module
from typing import Any, TextIO, cast

from megasweep.sweeps.errors import ShownError, UsageError, choices
from megasweep.sweeps.secrets import hide, typed_secrets
from megasweep.version import __version__

_COMMANDS = {
    "demo": "Run a small real sweep on this machine's CPU, and write its report",
    "plan": "List a sweep's runs, and its rejected points with their reasons",
    "explain": "Show one layout's mesh, the shards of its tensors, and its random seeds",
    "run": "Run a sweep, or what is left of it, here or on Slurm",
    "tune": "Find the fastest layout of one job with a few short runs",
    "profile": "Trace a few steps of a sweep's winner, and show where their time goes",
    "predict": "Add predicted step times and peak memory to a table of layouts",
    "fit": "Fit a hardware file's constants to your own finished sweeps",
    "status": "Show where each run of a sweep stands",
    "wait": "Wait for a sweep, then show its results",
    "logs": "Print or follow a run's log",
    "cancel": "Cancel a sweep, or some of its runs",
    "doctor": "Check a cluster or this machine before spending hours on it",
    "selftest": "Show with tiny runs that this machine or a cluster trains correctly",
    "report": "Turn sweep folders or any training logs into one HTML file, or into tables",
    "study": "Find the best learning rate and batch size, and forecast them for a larger model",
    "check": "Say whether each run trains the same model as its reference",
    "diagnose": "Name the layer and the tensor at which a layout first goes wrong",
    "compare": "Gate a new sweep or log against an old one, or against a baseline",
    "baseline": "Save runs as a small file to commit and to compare with",
    "import": "Make a config from a Megatron log, a launch script or a Hugging Face config.json",
    "export": "Write one run as a torchrun or sbatch script that needs no megasweep",
    "data": "Tokenize text or JSONL into Megatron's .bin/.idx format",
}
_COMPLETION = {"-sc", "--shell-completion"}
_EXIT_USAGE = 2
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def _help() -> str:
    commands = "\n".join(f"  {name:10}{purpose}" for name, purpose in _COMMANDS.items())
    return (
        "usage: megasweep COMMAND [ARGUMENTS]\n\n"
        "Sweep Megatron-LM over parallel layouts, dtypes and FP8 recipes.\n\n"
        f"commands:\n{commands}\n\n"
        "`megasweep COMMAND --help` describes a command. `run --help` lists every setting.\n"
        'For tab completion in bash: eval "$(megasweep -sc install=bash)"'
    )


class _Hiding:
    """A stream that leaves out some secrets."""

    def __init__(self, stream: TextIO, secrets: list[str]) -> None:
        self._stream, self._secrets = stream, secrets

    def write(self, text: str) -> int:
        return self._stream.write(hide(text, self._secrets))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def main(argv: Sequence[str] | None = None) -> int:
    words = (sys.argv[1:] if argv is None else argv) or [""]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's locale may be plain ASCII
    # Errors repeat what was typed, argparse's too, and CI keeps them in its logs.
    secrets = typed_secrets(words, os.environ)
    with redirect_stderr(cast(TextIO, _Hiding(sys.stderr, secrets))) if secrets else nullcontext():
        return _exit_code(*words)


def _exit_code(command: str, *arguments: str) -> int:
    try:
        exit_code = _dispatch(command, list(arguments))
        sys.stdout.flush()
    except UsageError as error:
        print(f"megasweep: {error}", file=sys.stderr)
        return _EXIT_USAGE
    except BrokenPipeError:  # as with `megasweep plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"megasweep: {where}{error.strerror or error}.", file=sys.stderr)
        return _EXIT_USAGE
    except KeyboardInterrupt:
        print("megasweep: interrupted.", file=sys.stderr)
        return _EXIT_INTERRUPTED
    return exit_code


def _dispatch(command: str, arguments: list[str]) -> int:
    if flags := _COMPLETION.intersection([command, *arguments[:1]]):
        from megasweep.commands.shared import completion

        return completion.main([word for word in arguments if word not in flags], _COMMANDS)
    if command in _COMMANDS:
        module = command + "_" * keyword.iskeyword(command)
        try:
            return int(import_module(f"megasweep.commands.{module}").main(arguments))
        except ShownError:
            return 0
    if command in ("-h", "--help", "help"):
        print(_help())
    elif command == "--version":
        print(f"megasweep {__version__}")
    elif command:
        raise UsageError(f"Unknown command {command!r}. {choices(command, _COMMANDS)}")
    else:
        print(_help(), file=sys.stderr)
        return _EXIT_USAGE
    return 0
