"""Run a workload's program, a Python function or a command, in each of this node's ranks."""

import argparse
import importlib
import json
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from . import entry, log, node_launcher
from .snapshot import shell

# Only a running rank knows these variables, so the plan leaves them in a command as <<NAME>>.
_PLACEHOLDER = re.compile(
    r"<<(MASTER_ADDR|MASTER_PORT|NODE_RANK|NNODES|RANK|LOCAL_RANK|LOCAL_WORLD_SIZE"
    r"|MEGASWEEP_ATTEMPT)>>"
)


def _import(program: dict[str, Any]) -> None:
    sys.path += [folder for folder in program["path"] if folder not in sys.path]
    with entry.fast_imports():
        for module in program["imports"]:
            importlib.import_module(module)


def _import_for_server(options: argparse.Namespace) -> None:
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # looks without starting CUDA
    _import(options.program)
    if any(link.resolve().name == "nvidia-uvm" for link in Path("/proc/self/fd").iterdir()):
        sys.exit(1)  # an import has started CUDA, which does not survive a fork


def _call(program: dict[str, Any]) -> None:
    _import(program)
    module, _, function = program["entry"].partition(":")
    getattr(importlib.import_module(module), function)(**entry.in_attempt(program["arguments"]))


def _exec(command: list[str]) -> None:
    words = [_PLACEHOLDER.sub(lambda found: os.environ[found[1]], word) for word in command]
    words = shell.as_submitted(words)
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # or its steps would be logged only at the end
    os.environ.pop("PYTHONSAFEPATH", None)  # the launcher's; a script imports from its own folder
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    try:
        os.execvp(words[0], words)
    except OSError as error:
        sys.exit(f"{type(error).__name__}: cannot start {words[0]}: {error.strerror}")


def _run(options: argparse.Namespace) -> int:
    program = options.program
    is_first_node = options.nodes == 1 or os.environ["SLURM_PROCID"] == "0"
    if is_first_node:
        facts = {key: program.get(key) for key in ("patterns", "train_iters", "is_timed")}
        log.record(
            "workload", name=options.workload, device=options.device, gpus=options.ranks, **facts
        )
    if options.device == "cpu":
        _import(program)  # before the fork, which CUDA would not survive
    code = node_launcher.run_ranks(
        options.ranks,
        lambda: _call(program) if program["entry"] else _exec(program["command"]),
        options.nodes,
        with_store="torch" in program["imports"],
        one_per_node=program["one_per_node"],
    )
    if is_first_node and code == 0:
        log.record("done")
    return code


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, parents=[entry.OPTIONS])
    parser.add_argument("--workload", required=True, help="its name, for the log")
    parser.add_argument("program", type=json.loads)
    return entry.main(parser, argv, _import_for_server, _run)
