"""Train a small model to predict the next byte of some Python source, with plain PyTorch and DDP.

It knows nothing of megasweep, and has a log format of its own.
"""

import argparse
import sysconfig
import time
from pathlib import Path

import torch
import torch.distributed as distributed
from torch import nn

CONTEXT, WIDTH = 8, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=64, help="over all ranks")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
torch.manual_seed(options.seed)
text = torch.tensor(list(Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes()))
windows = text.unfold(0, CONTEXT + 1, 1)
layers = nn.Embedding(256, WIDTH), nn.Flatten(), nn.Tanh(), nn.Linear(CONTEXT * WIDTH, 256)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for step in range(1, options.steps + 1):
    began = time.perf_counter()
    share = windows[torch.randint(len(windows), (options.batch,))].chunk(ranks)[rank]
    loss = nn.functional.cross_entropy(model(share[:, :-1]), share[:, -1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total = loss.detach()
    distributed.all_reduce(total)
    if rank == 0:
        print(f"[{step}] xent {total / ranks:.7f} in {time.perf_counter() - began:.6f}s")
distributed.barrier()
distributed.destroy_process_group()
