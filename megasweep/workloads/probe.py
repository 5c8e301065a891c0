"""What a rank can tell about where it runs: for each log's first line, and for `doctor`."""

import argparse
import json
import os
import platform
import socket
import sys
from typing import Any


def versions(device: str) -> dict[str, str | None]:
    import torch
    from megatron.core.package_info import __version__

    found = {
        "megatron": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
    }
    if device == "cuda" and torch.cuda.is_available():
        found |= {
            "te": getattr(sys.modules.get("transformer_engine"), "__version__", None),
            "cuda": torch.version.cuda,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())),
            "gpu": torch.cuda.get_device_name(0),
            "tf32": "on" if os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1" else None,
        }
    return found


def check(device: str, flags: list[str]) -> None:
    """Reduce a tensor over all ranks, and report which of `flags` Megatron does not know."""
    import torch
    import torch.distributed as distributed

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    total = torch.ones(1, device=device)
    distributed.all_reduce(total)
    hosts: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(hosts, socket.gethostname())
    if distributed.get_rank() == 0:
        found = {"sum": total.item(), "hosts": sorted(set(hosts)), "unknown_flags": _unknown(flags)}
        print(f"megasweep: probe {json.dumps(found)}")
    distributed.barrier()


def _unknown(flags: list[str]) -> list[str]:
    from megatron.training.arguments import parse_args

    known: set[str] = set()

    def note(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        known.update(parser._option_string_actions)
        return parser

    sys.argv = ["probe"]
    parse_args(extra_args_provider=note)
    return [flag for flag in flags if flag.startswith("--") and flag not in known]
