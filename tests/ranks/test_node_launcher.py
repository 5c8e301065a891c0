"""Forked ranks and torchrun's have to behave alike. Here, torchrun's are on the CPU too."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from megasweep.analysis.logs.outcomes import judge
from megasweep.analysis.logs.reader import read_log
from megasweep.ranks import node_launcher, pretrain
from megasweep.sweeps.planning.plan import plan
from tests.helpers import PROGRAMS, megatron_env, wait_until, write

both_ways = pytest.mark.parametrize(
    "how", ["fork", pytest.param("torchrun", marks=pytest.mark.slow)]
)
VARIABLES = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NODE_RANK", "NNODES"]
ALL_REDUCE = (
    "import torch, torch.distributed as d\n"
    "d.init_process_group('gloo'); total = torch.ones(1); d.all_reduce(total)\n"
)


def start(how, world, code, *words, nodes=1, stdin=None, **env):
    return subprocess.Popen(
        [sys.executable, PROGRAMS / "start_ranks.py", how, str(world), str(nodes), code, *words],
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | env,
    )


def start_node(node, how, world, code, *words, **env):
    """Start one of two nodes, which meet in the working folder."""
    shared = {"MEGASWEEP_ATTEMPT": str(Path.cwd()), "GLOO_SOCKET_IFNAME": "lo"}
    return start(how, world, code, *words, nodes=2, SLURM_PROCID=node, **shared | env)


def finish(launcher):
    output = launcher.communicate(timeout=120)[0]
    return launcher.returncode, output


def cause(output, code):
    return judge(read_log(write(Path("train.log"), output))[-1], code).cause


@pytest.mark.slow
@both_ways
def test_ranks_meet_on_loopback_only(how):
    code = ALL_REDUCE + (
        "import psutil; own = psutil.Process()\n"
        "sockets = own.net_connections() + own.parent().net_connections()\n"
        "bound = {s.laddr.ip for s in sockets if s.status == 'LISTEN'}\n"
        "d.barrier(); print(f'{total.item()} {bound}\\n', end='')"
    )
    assert finish(start(how, 2, code)) == (0, "2.0 {'127.0.0.1'}\n" * 2)


@pytest.mark.slow
@both_ways
def test_two_nodes_meet_through_the_attempts_folder(how):
    code = ALL_REDUCE + "print(total.item(), os.environ['RANK']); d.barrier()"
    nodes = [start_node(node, how, 2, code) for node in "10"]
    assert list(map(finish, nodes)) == [(0, "2.0 1\n"), (0, "2.0 0\n")]


@pytest.mark.slow
def test_the_store_outlasts_a_node_that_is_slow_to_leave_torchruns_exit_barrier():
    job = "torchrun", 2, "pass"
    nodes = [start_node("0", *job), start_node("1", *job, LATE_IN_EXIT_BARRIER="1")]
    assert list(map(finish, nodes)) == [(0, ""), (0, "")]


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_the_store_outlasts_the_first_of_the_forked_ranks(nodes, tmp_path):
    code = ALL_REDUCE + (
        "import time; store = d.distributed_c10d._get_default_store()\n"
        "if d.get_rank() == 1: time.sleep(1); print(store.add('late', 7))"
    )
    env = {"MEGASWEEP_ATTEMPT": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    launchers = [start("fork", 2, code, nodes=nodes, SLURM_PROCID=n, **env) for n in "01"[:nodes]]
    assert list(map(finish, launchers)) == [(0, ""), (0, "7\n")][-nodes:]


@pytest.mark.slow
def test_the_first_node_does_not_wait_for_one_that_failed():
    code = "import torch; sys.exit(3 * int(os.environ['RANK']))"
    nodes = [start_node(node, "fork", 2, code) for node in "01"]
    assert list(map(finish, nodes)) == [(0, ""), (3, "megasweep: rank 1 exited with 3\n")]


@pytest.mark.slow
def test_a_first_node_that_failed_does_not_wait_for_the_others():
    alone = start_node("0", "fork", 2, "import torch; sys.exit(3)")
    assert finish(alone) == (3, "megasweep: rank 0 exited with 3\n")


@pytest.mark.slow
def test_two_nodes_finish_although_the_attempts_folder_was_moved(tmp_path):
    code = ALL_REDUCE + "d.get_rank() or os.rename('attempt', 'moved'); d.barrier()"
    (attempt := tmp_path / "attempt").mkdir()
    nodes = [start_node(node, "fork", 2, code, MEGASWEEP_ATTEMPT=str(attempt)) for node in "01"]
    assert list(map(finish, nodes)) == [(0, ""), (0, "")]


@both_ways
def test_each_rank_has_its_variables_its_cpus_and_the_arguments_unchanged(how):
    code = (
        f"import json; variables = [int(os.environ[name]) for name in {VARIABLES}]\n"
        "own = [*variables, [*os.sched_getaffinity(0)], sys.argv[5:]]\n"
        "print(json.dumps(own) + '\\n', end='')"
    )
    words = ["--", "$$ ${local_rank} $HOME", ""]
    near = [[max(os.sched_getaffinity(0))], [min(os.sched_getaffinity(0))]]
    env = {"CPUS_NEAR_GPUS": json.dumps(near)}
    nodes = [start_node(node, how, 4, code, *words, **env) for node in "01"]
    for node, (exit_code, output) in enumerate(map(finish, nodes)):
        assert exit_code == 0, output
        assert sorted(map(json.loads, output.splitlines())) == [
            [2 * node + local, local, 4, 2, node, 2, near[local], words] for local in (0, 1)
        ]


@both_ways
@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        ("sys.exit(3)", 3, "exited with 3"),
        ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL"),
    ],
)
def test_one_failed_rank_ends_the_others(how, failure, code, message):
    rank = f"import time; {failure} if os.environ['RANK'] == '1' else time.sleep(600)"
    ending = finish(start(how, 3, rank))
    assert ending == (code, f"megasweep: rank 1 {message}\n")
    assert cause(ending[1], code) == f"rank 1 {message}"


@pytest.mark.slow
@both_ways
def test_a_killed_rank_is_the_cause_although_the_others_fail_at_once(how):
    code = ALL_REDUCE + "d.barrier(); os.environ['RANK'] == '1' and os.kill(os.getpid(), 9)\n"
    exit_code, output = finish(start(how, 2, code + "d.all_reduce(total)"))
    assert (exit_code, cause(output, exit_code)) == (137, "rank 1 was killed by SIGKILL")


def test_a_killed_rank_is_the_cause_although_the_launcher_sees_another_fail_first():
    code = (
        "os.write(1, b'%d\\n' % os.getpid()); os.read(0, 1)\n"
        "os.kill(os.getpid(), 9) if os.environ['RANK'] == '1' else sys.exit(1)"
    )
    launcher = start("fork", 2, code, stdin=subprocess.PIPE)
    ranks = [psutil.Process(int(launcher.stdout.readline())) for _ in range(2)]
    launcher.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(launcher.pid).status() == psutil.STATUS_STOPPED)
    os.write(launcher.stdin.fileno(), b"go")
    wait_until(lambda: all(rank.status() == psutil.STATUS_ZOMBIE for rank in ranks))
    launcher.send_signal(signal.SIGCONT)
    assert finish(launcher) == (137, "megasweep: rank 1 was killed by SIGKILL\n")


@both_ways
def test_a_ranks_own_error_is_the_cause(how):
    code, output = finish(start(how, 2, "assert os.environ['RANK'] == '0', 'no such layout'"))
    assert (code, cause(output, code)) == (1, "AssertionError: no such layout")


@both_ways
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_ranks_end_with_their_launcher(how, number):
    code = "import time; print(f'{os.getpid()}\\n', end='', flush=True); time.sleep(600)"
    launcher = start(how, 2, code)
    ranks = [psutil.Process(int(launcher.stdout.readline())) for _ in range(2)]
    launcher.send_signal(number)
    assert finish(launcher) == (-number, "")

    def has_ended(rank):
        try:
            return rank.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_ended, ranks)), seconds=10)


def test_megatrons_ranks_on_gpus_are_torchruns(monkeypatch):
    monkeypatch.setattr(node_launcher, "torchrun", lambda *shape: shape)
    assert pretrain.run(pretrain.PARSER.parse_args(["--ranks", "16", "--nodes", "2"])) == (16, 2)


@pytest.mark.training
def test_megatron_trains_alike_under_torchrun():
    overrides = "hardware=cpu gpus=2 parallel.tp=2 parallel.pp=1 parity=false train.train_iters=2"
    (run,) = plan([*overrides.split(), "train.global_batch_size=2"]).runs
    entry = [sys.executable, "-m", "megasweep.ranks.pretrain", "--ranks", "2", "--device", "cpu"]

    def results(*options):
        command = [*entry, *options, "--", *run.argv]
        log = subprocess.run(command, env=megatron_env(), capture_output=True, text=True)
        assert log.returncode == 0, log.stderr
        return sorted(re.findall(r"^megasweep: .*|lm loss: \S+", log.stdout, re.M))

    forked = results()
    assert sum("lm loss" in line for line in forked) == 2
    assert results("--torchrun") == forked
