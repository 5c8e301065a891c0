"""The laws of one series of runs, and what they forecast for a larger model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from megasweep.analysis.formats import abbreviated
from megasweep.analysis.study.extent import Extent, Undetermined, lines_among
from megasweep.analysis.study.loss_law import LossLaw, determines_a_law, loss_law
from megasweep.analysis.study.partial_grids import Grids
from megasweep.analysis.study.power_laws import PowerLaw
from megasweep.analysis.study.rungs import AXES, Rung

T = TypeVar("T")
_LOST = 1.1  # times the loss of a rung with no more parameters and no more tokens
_SURE_CORRECTION = 0.005  # of the loss of a partial grid
_CUT_BY_EDGES = (
    "At too many sizes and budgets its optimum lies on the grid's edge, so the law does not reach "
    "this far. Widen the grid."
)


@dataclass(frozen=True, kw_only=True)
class Forecast:
    params: float
    tokens: float
    lr: float | None
    global_batch_size: int | None
    loss: float | None
    loss_low: float | None
    loss_high: float | None
    params_factor: float | None  # over the largest that was fitted
    tokens_factor: float | None
    refusals: dict[str, str]  # why lr, batch or loss has no value


@dataclass(frozen=True)
class Laws:
    rungs: list[Rung]
    target: tuple[float, float] | None = None  # chooses among laws that hold only along a line

    @cached_property
    def lost(self) -> list[Rung]:
        """The rungs at which even the best run went wrong, since a smaller one does far better."""
        trained = [rung for rung in self.rungs if rung.lowest_loss]
        logs, losses = Extent.of(trained).logs, np.array([rung.lowest_loss for rung in trained])
        return [
            rung
            for rung, place, loss in zip(trained, logs, losses, strict=True)
            if loss > _LOST * losses[(logs <= place).all(axis=1)].min()
        ]

    @cached_property
    def _sound(self) -> list[Rung]:
        lost = set(self.lost)
        return [rung for rung in self.rungs if rung.lowest_loss and rung not in lost]

    @cached_property
    def partial_grids(self) -> dict[Rung, float | None]:
        return Grids(self._sound).excess

    @cached_property
    def _loss(self) -> LossLaw | str:
        excess = self.partial_grids
        losses = {r: (r.lowest_loss or 0) / math.exp(excess.get(r) or 0) for r in self._sound}
        return _or_reason(partial(loss_law, self._for_the_loss(), losses))

    def _for_the_loss(self) -> list[Rung]:
        """Do without large corrections if possible, and take a line if nothing else holds."""
        unsure = {r for r, x in self.partial_grids.items() if x is None or x > _SURE_CORRECTION}
        choices = [[rung for rung in self._sound if rung not in unsure], self._sound]
        if not determines_a_law(Extent.of(self._sound)):
            choices += sorted(lines_among(self._sound), key=len, reverse=True)

        def serves(rungs: list[Rung]) -> bool:
            extent = Extent.of(rungs)
            return determines_a_law(extent) and (
                not self.target or extent.covers(np.log(self.target))
            )

        usable = filter(serves, choices)
        return min(usable, key=lambda rungs: Extent.of(rungs).is_line, default=self._sound)

    @cached_property
    def _settings(self) -> dict[str, PowerLaw | str]:
        left_out = set(self.left_out)
        grids = Grids([rung for rung in self._sound if rung not in left_out])
        return {axis: _or_reason(partial(grids.law, axis)) for axis in AXES}

    @property
    def loss(self) -> LossLaw | None:
        return None if isinstance(self._loss, str) else self._loss

    def setting(self, axis: str) -> PowerLaw | None:
        return None if isinstance(law := self._settings[axis], str) else law

    @property
    def refusals(self) -> dict[str, str]:
        laws = {**self._settings, "loss": self._loss}
        return {name: law for name, law in laws.items() if isinstance(law, str)}

    @property
    def left_out(self) -> list[Rung]:
        return self.lost + (self.loss.left_out if self.loss else [])

    def forecast(self, params: float, tokens: float) -> Forecast:
        place, refusals = np.log([params, tokens]), self.refusals
        laws: dict[str, PowerLaw | LossLaw | None] = {axis: self.setting(axis) for axis in AXES}
        values = {}
        for name, law in (laws | {"loss": self.loss}).items():
            if law and law.extent.covers(place):
                values[name] = law.at(place)
            elif isinstance(law, PowerLaw) and law.is_cut_by_edges:
                refusals[name] = _CUT_BY_EDGES
            elif law:
                refusals[name] = _off_the_line(law.extent, params, tokens)
        low, high = self.loss.interval(place) if self.loss and "loss" in values else (None, None)
        fitted = self.loss.rungs if self.loss else self._sound
        return Forecast(
            params=params,
            tokens=tokens,
            lr=values.get("lr"),
            global_batch_size=_divisible(values["batch"]) if "batch" in values else None,
            loss=values.get("loss"),
            loss_low=low,
            loss_high=high,
            params_factor=params / max(rung.params for rung in fitted) if fitted else None,
            tokens_factor=tokens / max(rung.tokens for rung in fitted) if fitted else None,
            refusals=refusals,
        )


def _divisible(batch: float) -> int:
    """Round by up to 3%, to a size that many GPUs can share."""
    unit = 2 ** max(int(math.log2(max(batch, 1))) - 4, 0)
    return int(max(round(batch / unit), 1) * unit)


def _or_reason(fit: Callable[[], T]) -> T | str:
    try:
        return fit()
    except Undetermined as reason:
        return str(reason)


def _off_the_line(extent: Extent, params: float, tokens: float) -> str:
    other = abbreviated(math.exp(extent.other_on_line(np.log([params, tokens]))))
    if extent.leading:
        return f"It was fitted to one size, {other} parameters. Add more sizes."
    return (
        "Its sizes and budgets lie on one line, so their effects cannot be told apart. At this "
        f"size it holds only for about {other} tokens. Add another number of tokens at each size."
    )
