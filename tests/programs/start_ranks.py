"""`start_ranks.py fork|torchrun RANKS NODES CODE [WORD...]` runs some Python in each rank."""

import json
import os
import sys
import time

from megasweep.ranks import affinity, node_launcher

cpus = None
if sys.argv[1] == "--rank-cpus":
    cpus = json.loads(sys.argv[2])
    del sys.argv[1:3]
how, world, nodes, code = sys.argv[1:5]


def main():
    exec(code, {"os": os, "sys": sys})


if cpus is not None:
    node_launcher.run_and_exit(lambda: node_launcher.be_rank(cpus, main))
if near := os.environ.get("CPUS_NEAR_GPUS"):
    affinity.cpus_by_rank = lambda count: list(map(set, json.loads(near)))
if os.environ.get("LATE_IN_EXIT_BARRIER"):
    from torch.distributed.elastic.utils import store

    check_in = store._barrier_nonblocking

    def check_in_and_pause(**arguments):
        key = check_in(**arguments)
        time.sleep(2 if "terminal_state" in key else 0)
        return key

    store._barrier_nonblocking = check_in_and_pause
if how == "torchrun":
    sys.exit(node_launcher.torchrun(int(world), int(nodes)))
sys.exit(node_launcher.run_ranks(int(world), main, int(nodes), with_store="torch" in code))
