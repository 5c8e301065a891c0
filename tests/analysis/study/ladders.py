"""Ladders whose laws are exact, and the study of them."""

import contextlib
import io
import itertools
import json
import math
from pathlib import Path

from megasweep.cli import main
from tests.helpers import write

TITLES = ("params", "tokens", "lr", "global_batch_size", "loss")
SIZES, RATIOS = (1e8, 2e8, 4e8, 8e8), (10, 30, 90)
RATES, BATCHES = [2.5e-4 * 2**n for n in range(7)], [32 * 2**n for n in range(7)]
TARGET = (2.4e9, 7.2e10)
AT = "--at=params=2.4e9,tokens=7.2e10"


def best_rate(params, tokens):
    return 2e-3 * (params / 2e8) ** -0.5 * (tokens / 6e9) ** 0.2


def best_batch(params, tokens):
    return 200 * (tokens / 6e9) ** 0.5


def lowest_loss(params, tokens):
    return 1.7 + 400 / params**0.34 + 410 / tokens**0.28


def loss_at(params, tokens, lr, batch):
    x, y = math.log(lr / best_rate(params, tokens)), math.log(batch / best_batch(params, tokens))
    return lowest_loss(params, tokens) * math.exp(0.01 * x * x + 0.005 * y * y)


def grid(sizes=SIZES, ratios=RATIOS, rates=RATES, batches=BATCHES):
    return [
        [size, size * ratio, lr, batch, round(loss_at(size, size * ratio, lr, batch), 6)]
        for size, ratio, lr, batch in itertools.product(sizes, ratios, rates, batches)
    ]


def final_losses(sizes=SIZES, ratios=RATIOS):
    return [[n, n * ratio, lowest_loss(n, n * ratio)] for n in sizes for ratio in ratios]


def table(rows, titles=None, name="runs.csv"):
    titles = titles or (TITLES if len(rows[0]) == 5 else ("params", "tokens", "loss"))
    return write(Path(name), "".join(",".join(map(str, row)) + "\n" for row in (titles, *rows)))


def studied(*arguments, expect=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["study", *map(str, arguments), "--json"]) == expect
    return json.loads(output.getvalue(), parse_constant=int)  # int refuses NaN
