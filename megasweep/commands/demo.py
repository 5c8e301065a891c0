"""`megasweep demo`."""

import argparse

from megasweep.commands import run
from megasweep.sweeps.config.hydra_settings import own_key

_SHORT = ["train.train_iters=10", "train.global_batch_size=8", "train.eval_iters=1"]
OVERRIDES = ["sweep=demo_layouts,demo_te,demo_precisions", "out=outputs/demo", *_SHORT]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megasweep demo",
        description="Train a tiny GPT with real Megatron on this machine's CPU: dp, tp, sp and "
        "pp with Megatron's own layers, with Transformer Engine over stand-in kernels, and with "
        "its FP8.",
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="settings, such as out=DIR"
    )
    typed = parser.parse_args(arguments).overrides
    has_folder = any(own_key(word.lstrip("+").partition("=")[0]) == "out" for word in typed)
    ours = [line for line in OVERRIDES if not (has_folder and line.startswith("out="))]
    return run.main([*ours, *typed])
