"""Logs with chosen curves, and the verdicts on them."""

import contextlib
import io
import json
from pathlib import Path

import numpy as np

from megasweep.cli import main
from tests.analysis.texts import DONE, memory
from tests.helpers import arguments_dump, iteration_line, write

BF16 = {"params_dtype": "torch.bfloat16"}
TE = BF16 | {"transformer_impl": "transformer_engine"}
FP8 = TE | {"fp8": "hybrid"}
TP2 = {"tensor_model_parallel_size": 2}
SP = TP2 | {"sequence_parallel": True}
ARGUMENTS = {
    "num_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "seq_length": 100,
    "data_parallel_size": 1,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "sequence_parallel": False,
    "params_dtype": "torch.float32",
    "transformer_impl": "local",
    "fp8": None,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "lr": 0.001,
    "seed": 1,
    "data_path": "['/data/web']",
    "pretrained_checkpoint": "/start",
    "log_interval": 1,
}


def curve(gap=0.0, *, noise=0.0, steps=100, draw=0):
    """`gap` is a share of the loss, or one for each step."""
    loss = 3 + 5 * np.exp(-np.arange(steps) / 20)
    return loss * (1 + gap + np.random.default_rng(draw).normal(0, noise, steps))


def log(path, losses=None, *, norm=1.25, ms=100.0, peak=None, lines=None, end=DONE, **arguments):
    """`lines` replaces the lines of some iterations."""
    losses = curve() if losses is None else losses
    every = arguments.get("log_interval", 1)
    norms = np.broadcast_to(norm, len(losses))
    steps = {
        n * every: iteration_line(
            n * every, loss, ms + n % 3 / 10, of=len(losses) * every, samples=8 * n * every
        ).replace("norm: 1.250", f"norm: {norms[n - 1]:.3f}")
        for n, loss in enumerate(losses, 1)
    }
    text = "".join((steps | (lines or {})).values()) + (memory(0, peak) + "\n" if peak else "")
    return write(Path(path), arguments_dump(**ARGUMENTS | arguments) + text + end)


def seeds(stem, gap=0.0, *, count=3, noise=0.001, **options):
    """The seed moves the loss by far more than the margin, as it does in small runs."""
    for seed in range(1, count + 1):
        losses = curve(gap, noise=noise, draw=[seed, *stem.encode()]) * (1 + seed / 30)
        log(f"{stem}_seed{seed}.log", losses, seed=seed, **options)


def judged(*arguments):
    """The JSON of a command, whose exit code must agree with it."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exit_code = main([*map(str, arguments), "--json"])
    result = json.loads(output.getvalue(), parse_constant=int)  # int refuses NaN
    assert exit_code == {"pass": 0, "fail": 1, "inconclusive": 3}[result["verdict"]]
    return result


def only_check(*arguments):
    (check,) = judged(*arguments)["checks"]
    return check | {"text": " ".join([check["message"], *check["notes"], check["remedy"] or ""])}


def verdicts(result):
    return {(check["name"], check["kind"]): check["verdict"] for check in result["checks"]}
