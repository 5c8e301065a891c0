"""The options and the start-up that `pretrain`, `program` and `validation` share."""

import argparse
import gc
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import node_launcher, warm_start

_ATTEMPT_DIR = "<<MEGASWEEP_ATTEMPT>>"
OPTIONS = argparse.ArgumentParser(add_help=False)
OPTIONS.add_argument("--ranks", type=int, help="start this many ranks")
OPTIONS.add_argument("--nodes", type=int, default=1, help="spread over this many srun tasks")
OPTIONS.add_argument("--device", choices=["cuda", "cpu", "neuron"], default="cuda")
OPTIONS.add_argument("--serve", type=int, metavar="FD", help="only import, for --warm clients")
OPTIONS.add_argument("--serve-at", metavar="SOCKET", help="likewise, on a socket of its own")
OPTIONS.add_argument("--warm", metavar="SOCKET", help="start from this server's imports")
OPTIONS.add_argument("--snapshot", metavar="FILE", help="run the user's code as it is there")


def main(
    parser: argparse.ArgumentParser,
    argv: list[str],
    make_imports: Callable[[argparse.Namespace], None],
    run: Callable[[argparse.Namespace], int],
) -> int:
    """Call `run`, here or in a warm server, or else be such a server. Return the exit code."""
    options = parser.parse_args(argv)
    # One write a line keeps the ranks' lines whole in their shared pipe.
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
    os.environ.update(in_attempt({k: v for k, v in os.environ.items() if _ATTEMPT_DIR in v}))
    is_server = options.serve is not None or options.serve_at
    if options.ranks or is_server:
        node_launcher.die_with_parent()
    if is_server:
        _use_snapshot(options)
        if options.serve_at:
            address = warm_start.named(options.serve_at)
            listener = socket.create_server(address, family=socket.AF_UNIX)
        else:
            listener = socket.socket(fileno=options.serve)
        make_imports(options)  # if this fails, each client imports for itself and logs the error
        warm_start.serve(listener, lambda argv: run(_use_snapshot(parser.parse_args(argv))))

    def job() -> int:
        code = warm_start.delegate(options.warm, argv) if options.warm else None
        return run(options) if code is None else code

    if not options.snapshot:
        return job()
    from .snapshot import guard

    return guard.run_guarded(options.snapshot, job)


def in_attempt(value: Any) -> Any:
    """Put the attempt's folder in place of its mark, in a text or in a list or a dict of them."""
    if isinstance(value, list):
        return list(map(in_attempt, value))
    if isinstance(value, dict):
        return {key: in_attempt(item) for key, item in value.items()}
    if isinstance(value, str) and _ATTEMPT_DIR in value:
        return value.replace(_ATTEMPT_DIR, os.environ["MEGASWEEP_ATTEMPT"])
    return value


def _use_snapshot(options: argparse.Namespace) -> argparse.Namespace:
    if options.snapshot:
        from .snapshot import guard  # only here, as an exported script does not carry it

        guard.use(options.snapshot)
    return options


@contextmanager
def fast_imports() -> Iterator[None]:
    """Keep the garbage collector away from imports, which make many objects and no garbage."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
