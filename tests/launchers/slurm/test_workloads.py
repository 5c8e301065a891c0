"""Workloads other than Megatron under real Slurm."""

import sys
from pathlib import Path

from megasweep import load
from tests.cluster import ON_SLURM, finish
from tests.helpers import megasweep, run_next_byte, write

CODE = """
import os
import numpy

def numbers(n): return numpy.arange(n)
def total(items): return 1 / len(items)
def is_forked(output):
    print("forked from", open(f"/proc/{os.getppid()}/cmdline").read().count("--serve-at"), "server")
"""


def test_a_command_trains_on_one_node_and_on_two():
    run_next_byte(*ON_SLURM, "launcher.gpus_per_node=1")
    runs = finish("out", expect=0)
    assert [len(run["hosts"].split(",")) for run in runs] == [1, 2]
    assert [run["last_iteration"] for run in runs] == [20, 20]
    assert "The loss matches at every step" in megasweep("check", "out").stdout


def test_a_command_can_start_its_own_ranks_on_each_node():
    write(Path("rank.sh"), 'echo "I am $RANK/$WORLD_SIZE on $GROUP_RANK"\n')
    torchrun = (
        f"{sys.executable} -m torch.distributed.run --nnodes {{nodes}} --node-rank {{node_rank}} "
        "--nproc-per-node {gpus_per_node} --master-addr {master_addr} --master-port {master_port}"
    )
    command = [f"workload.command='{torchrun} --no-python bash rank.sh'", "workload.processes=node"]
    layout = ["gpus=4", "launcher.gpus_per_node=2"]
    megasweep("run", "workload=command", *ON_SLURM, *command, *layout, "out=out")
    (run,) = finish("out", expect=0)
    lines = [line for line in Path(run["log"]).read_text().splitlines() if "I am" in line]
    assert sorted(lines) == [f"I am {rank}/4 on {rank // 2}" for rank in range(4)]


def test_timed_runs_share_a_job_and_its_imports_and_outlast_failures():
    write(Path("mine.py"), CODE)
    code = ["function=mine:total", "inputs=mine:numbers", "check=mine:is_forked"]
    settings = [f"workload.{setting}" for setting in (*code, "params.n=-2,-1,0,10,20")]
    megasweep("run", "workload=function", *ON_SLURM, *settings, "out=out")
    runs = finish("out", expect=1)
    assert [run["status"] for run in runs] == ["failed"] * 3 + ["completed"] * 2
    assert len({run["slurm_job"] for run in runs}) == 1
    assert all("forked from 1 server" in Path(run["log"]).read_text() for run in runs[3:])
    assert list(load("out").runs.timed_steps[3:]) == [200, 200]
