"""How well `study` forecasts from simulated ladders, whose truth its laws only approximate."""

import itertools
import math
import sys

import numpy as np
import pandas as pd

from megasweep.analysis.study.laws import Laws
from megasweep.analysis.study.points import DIVERGED, Point
from megasweep.analysis.study.rungs import rungs_of

SMALLEST, TOKENS = 1e8, 2e9
SEEDS = 100
MOST_REGRET, MOST_ERROR, LEAST_COVERED = 0.0015, 0.012, 0.8
# For each kind: the sizes, the tokens for each parameter, and the ratio between grid values.
KINDS = {
    "fine grid": ((1, 2, 4, 8), (10, 30, 100), math.sqrt(2)),
    "usual grid": ((1, 2, 4, 8), (10, 30, 100), 2),
    "coarse grid": ((1, 2, 4, 8), (10, 30, 100), 3),
    "three sizes": ((1, 2, 4), (10, 20, 40), 2),
    "close sizes": ((1, 1.4, 2), (10, 30, 100), 2),
    "very coarse": ((1, 2, 4, 8), (10, 30, 100), 4),
}
RANGES = {
    "floor": (1.5, 1.9),
    "alpha": (0.25, 0.4),
    "beta": (0.25, 0.4),
    "coupling": (0.7, 1.4),
    "bend": (-0.002, 0.002),
    "noise": (0.0005, 0.003),
    "lr_n": (-0.7, -0.2),
    "lr_d": (-0.2, 0.3),
    "b_n": (-0.1, 0.1),
    "b_d": (0.3, 0.6),
    "lr_0": (-6.4, -5.7),
    "b_0": (4.5, 5.2),
    "wobble": (-0.02, 0.02),
    "lr_curve": (0.004, 0.012),
    "b_curve": (0.002, 0.008),
    "skew": (0.0, 0.8),
    "ridge": (0.0, 0.5),
    "cliff": (0.9, 2.0),
}


class Truth:
    """A drawn world. Its loss couples size and budget, and its optima bend off their power laws."""

    def __init__(self, seed):
        self.seed = seed
        for number, (name, ends) in enumerate(RANGES.items()):
            setattr(self, name, float(np.random.default_rng([seed, number]).uniform(*ends)))

    def best(self, params, tokens):
        """Return the best learning rate and batch size, and the loss there."""
        n, d = math.log(params / SMALLEST), math.log(tokens / TOKENS)
        terms = 0.9 * math.exp(-self.alpha * n), 0.8 * math.exp(-self.beta * d)
        reducible = sum(term**self.coupling for term in terms) ** (1 / self.coupling)
        return (
            math.exp(self.lr_0 + self.lr_n * n + self.lr_d * d + self.wobble * n * n),
            math.exp(self.b_0 + self.b_n * n + self.b_d * d + self.wobble * n * d),
            (self.floor + reducible) * math.exp(self.bend * n**3 / 3),
        )

    def loss(self, params, tokens, lr, batch):
        """Too high a rate costs more than too low a one, and larger batches bear higher rates."""
        best_lr, best_batch, loss = self.best(params, tokens)
        y = math.log(batch / best_batch)
        x = math.log(lr / best_lr) - self.ridge * y
        of_lr = 2 * (math.expm1(self.skew * x) - self.skew * x) / self.skew**2
        return loss * (1 + self.lr_curve * of_lr + self.b_curve * y * y)

    def ladder(self, kind):
        sizes, ratios, step = KINDS[kind]
        random = np.random.default_rng(self.seed)
        rates = np.exp(np.arange(math.log(1.5e-4), math.log(2e-2), math.log(step)))
        batches = np.exp(np.arange(math.log(32), math.log(4100), math.log(max(step, 2))))
        for size, ratio, lr, batch in itertools.product(sizes, ratios, rates, batches):
            params, tokens = SMALLEST * size, SMALLEST * size * ratio
            loss = self.loss(params, tokens, lr, batch) * (1 + random.normal(0, self.noise))
            past_the_cliff = math.log(lr / self.best(params, tokens)[0]) > self.cliff
            if past_the_cliff or random.random() < 0.03:  # some blow up, and some half recover
                loss *= random.choice([math.nan, 3, random.uniform(1.02, 1.5)])
            ending = {"outcome": DIVERGED} if math.isnan(loss) else {"loss": loss}
            yield Point(name="", params=params, tokens=tokens, lr=lr, batch=batch, **ending)


def scores(kind, seed):
    """Return the loss that the forecast settings lose, the loss's error, and the interval's."""
    truth, (sizes, ratios, _) = Truth(seed), KINDS[kind]
    random = np.random.default_rng([seed, 100])
    params = SMALLEST * sizes[-1] * random.uniform(2, 4)
    tokens = params * random.choice(ratios)
    found = Laws(rungs_of(list(truth.ladder(kind)))).forecast(params, tokens)
    assert not found.refusals, found.refusals
    lowest = truth.best(params, tokens)[2]
    return {
        "regret": truth.loss(params, tokens, found.lr, found.global_batch_size) / lowest - 1,
        "error": abs(found.loss / lowest - 1),
        "covered": found.loss_low <= lowest <= found.loss_high,
        "half_width": found.loss_high / found.loss - 1,
    }


def main():
    print(f"{SEEDS} worlds each: the median, the 90th percentile and the worst")
    has_missed = False
    for kind in KINDS:
        found = pd.DataFrame(scores(kind, seed) for seed in range(SEEDS))
        spreads = found[["regret", "error"]].quantile([0.5, 0.9, 1])
        regret, error = (" / ".join(f"{x:.3%}" for x in spreads[name]) for name in spreads)
        print(
            f"{kind}: the settings lose {regret}, the loss is off by {error}, and intervals of "
            f"{found.half_width.median():.1%} each way hold {found.covered.mean():.0%}"
        )
        has_missed |= (spreads.loc[0.9] > [MOST_REGRET, MOST_ERROR]).any()
        has_missed |= found.covered.mean() < LEAST_COVERED
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
