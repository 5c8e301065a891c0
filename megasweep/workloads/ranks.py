"""Fork one process per rank on this host, and end them all when one fails.

Forking lets CPU ranks share one import of Megatron, which takes longer than a small run.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

_LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run_ranks(count: int, main: Callable[[], None]) -> int:
    """Call `main` in `count` forked ranks. Returns the exit code of the first that fails, or 0."""
    # Rank 0 serves the rendezvous from this very socket, so no other job can take the port first.
    with socket.create_server((_LOOPBACK, 0), backlog=count) as listener:
        os.environ.update(
            MASTER_ADDR=_LOOPBACK,
            MASTER_PORT=str(listener.getsockname()[1]),
            WORLD_SIZE=str(count),
            LOCAL_WORLD_SIZE=str(count),
            TORCHELASTIC_USE_AGENT_STORE="True",  # every rank joins that store as a client
        )
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        sys.stdout.flush()
        sys.stderr.flush()
        ranks = {}
        for rank in range(count):
            if (pid := os.fork()) == 0:
                run_and_exit(functools.partial(_be_rank, rank, listener, main))
            ranks[pid] = rank
    return _wait(ranks)


def _be_rank(rank: int, listener: socket.socket, main: Callable[[], None]) -> None:
    die_with_parent()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    _store = _serve_rendezvous(listener) if rank == 0 else None  # serves while referenced
    listener.close()
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise
    atexit._run_exitfuncs()  # TensorBoard and W&B flush their last steps here


def run_and_exit(main: Callable[[], None]) -> NoReturn:
    """End a forked process as the interpreter would, without returning into its parent's code."""
    code = 1
    try:
        main()
        code = 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        sys.stderr.write(traceback.format_exc())
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _serve_rendezvous(listener: socket.socket) -> object:
    from torch.distributed import TCPStore

    port = listener.getsockname()[1]
    return TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _wait(ranks: dict[int, int]) -> int:
    while ranks:
        pid, status = os.wait()
        if (rank := ranks.pop(pid, None)) is None:
            continue
        if code := os.waitstatus_to_exitcode(status):
            for other in ranks:
                os.kill(other, signal.SIGKILL)
            for other in ranks:
                os.waitpid(other, 0)
            how = (
                f"exited with {code}" if code > 0 else f"was killed by {signal.Signals(-code).name}"
            )
            print(f"megasweep: rank {rank} {how}", flush=True)
            return code if code > 0 else 128 - code
    return 0
