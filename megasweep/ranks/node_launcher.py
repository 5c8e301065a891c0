"""Start this node's ranks, and end them all when one fails.

torchrun starts Megatron's ranks on GPUs. All other ranks are forked, for one of two reasons:

- They share their imports, which take longer than a small run. That holds for Megatron on a CPU,
  and for timed workloads on any device. torchrun would start a new Python for each rank.
- A command or a function may run where torch, and so torchrun, is not installed.
"""

import atexit
import contextlib
import ctypes
import functools
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

from . import affinity, log
from .rendezvous import Rendezvous

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, however that happens."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def torchrun(world: int, nodes: int = 1) -> int:
    """Have torchrun repeat this process's command in each rank, with `--rank-cpus` added.

    Return the exit code of the first rank that failed. A signal is passed on to the ranks.
    """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import LaunchConfig, elastic_launch

    rendezvous = Rendezvous(world, nodes)
    # torchrun's store joins this one. By itself, it would listen on every network interface.
    rendezvous.open_store()
    config = LaunchConfig(
        min_nodes=nodes,
        max_nodes=nodes,
        nproc_per_node=world // nodes,
        run_id="megasweep",
        rdzv_backend="static",
        rdzv_endpoint=f"{rendezvous.host}:{rendezvous.port}",
        rdzv_configs={"rank": rendezvous.node},
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    script = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    cpus = json.dumps(list(map(sorted, affinity.cpus_by_rank(world // nodes))))
    # torchrun would fill in $local_rank, and turn $$ into $.
    words = [word.replace("$", "$$") for word in (*script, "--rank-cpus", cpus, *sys.argv[1:])]
    logging.disable(logging.ERROR)  # the log reader would take torchrun's summary for the cause
    try:
        elastic_launch(config, sys.executable)(*words)
        rendezvous.leave_store()
    except ChildFailedError as error:
        # The failures include the ranks that torchrun then ended with SIGTERM, and those that only
        # lost contact. Their times are whole seconds, so within one, a crash is the likely cause.
        rank, failure = min(
            error.failures.items(),
            key=lambda f: (f[1].timestamp, f[1].exitcode > 0 or f[1].exitcode == -signal.SIGTERM),
        )
        return _report_failure(rank, failure.exitcode)
    except SignalException as error:
        signal.signal(error.sigval, signal.SIG_DFL)
        signal.raise_signal(error.sigval)
    return 0


def run_ranks(
    world: int,
    main: Callable[[], None],
    nodes: int = 1,
    *,
    with_store: bool = True,
    one_per_node: bool = False,
) -> int:
    """Call `main` in a fork for each rank. Return the exit code of the first one that failed.

    Without torch's store, the port is left free for the ranks to serve their own rendezvous.
    """
    count = world // nodes
    cpus = [] if one_per_node else affinity.cpus_by_rank(count)
    rendezvous = Rendezvous(world, nodes)

    def start(rank: int) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % count))
        rendezvous.listener.close()
        be_rank(cpus, main)

    if with_store:
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # every rank joins as a client
    else:
        rendezvous.listener.close()
    sys.stdout.flush()
    sys.stderr.flush()
    first = rendezvous.node * count
    own = [first] if one_per_node else range(first, first + count)
    ranks = {fork(functools.partial(start, rank)): rank for rank in own}
    if not with_store:
        return _wait(ranks)
    rendezvous.open_store()  # here, as under torchrun, since any rank may be the last to end
    code = _wait(ranks)
    rendezvous.leave_store(has_failed=bool(code))
    return code


def be_rank(cpus_by_rank: Sequence[Collection[int]], main: Callable[[], None]) -> None:
    """Call `main` on this rank's CPUs, in a process that `run_and_exit` will end."""
    die_with_parent()
    if cpus_by_rank:
        os.sched_setaffinity(0, cpus_by_rank[int(os.environ["LOCAL_RANK"])])
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise
    atexit._run_exitfuncs()  # TensorBoard and W&B flush their last steps here


def fork(main: Callable[[], object]) -> int:
    """Call `main` in a child process, and return the child's pid."""
    return os.fork() or run_and_exit(main)


def run_and_exit(main: Callable[[], object]) -> NoReturn:
    """Call `main`, and exit with the code that Python would, without waiting for any thread."""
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


def _wait(ranks: dict[int, int]) -> int:
    while ranks:
        pid, status = os.wait()
        rank = ranks.pop(pid, None)
        if rank is not None and (code := os.waitstatus_to_exitcode(status)):
            # Of ranks that have ended together, a crash is the likely cause of the others' errors.
            failures = {rank: code} | _end_all(ranks)
            return _report_failure(*min(failures.items(), key=lambda failure: failure[1] >= 0))
    return 0


def _end_all(ranks: dict[int, int]) -> dict[int, int]:
    """Kill the ranks that still run, and return the exit codes of those that had ended."""
    codes, killed = {}, []
    for pid, rank in ranks.items():
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            codes[rank] = os.waitstatus_to_exitcode(status)
        else:
            os.kill(pid, signal.SIGKILL)
            killed.append(pid)
    for pid in killed:
        os.waitpid(pid, 0)
    return codes


def _report_failure(rank: int, code: int) -> int:
    """Log how a rank ended, and return its exit code as a shell would. A signal is negative."""
    how = f"exited with {code}" if code > 0 else f"was killed by {signal.Signals(-code).name}"
    log.say(f"rank {rank} {how}")
    return code if code > 0 else 128 - code
