"""The best learning rate or batch size as a power law of parameters and tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from megasweep.analysis.runs.timing import Floats
from megasweep.analysis.study.extent import Extent, Undetermined
from megasweep.analysis.study.rungs import AXES, Rung

_SCATTER = 0.1  # of an optimum's logarithm around the law, however well it is measured
_USUAL_EXPONENT = 0.7  # a noisy, narrow ladder must not extrapolate with one far beyond this
_OUTLIER = 2  # in standard errors
_SIDES = {"lowest": -1, None: 0, "highest": 1}


@dataclass(frozen=True)
class PowerLaw:
    """coefficient x params^exponents[0] x tokens^exponents[1]; on a line, one exponent is None."""

    coefficient: float
    exponents: tuple[float | None, float | None]
    extent: Extent  # of the rungs whose optimum is inside their grid
    is_cut_by_edges: bool  # only for that reason is the extent a line

    def at(self, place: Floats) -> float:
        return self.coefficient * math.exp(np.dot([one or 0 for one in self.exponents], place))


def power_law(rungs: Sequence[Rung], axis: str) -> PowerLaw:
    found = {rung: best for rung in rungs if (best := rung.optimum(axis))}
    if not found:
        raise Undetermined(f"The {AXES[axis]} was not swept at any size and budget.")
    inside = Extent.of([rung for rung, best in found.items() if not best.edge])
    if len(inside.logs) < 2 or max(inside.levels(0), inside.levels(1)) < 2:
        remedy = "Widen the grid." if len(inside.logs) < len(found) else "Add a size."
        raise Undetermined(
            f"A law for the {AXES[axis]} needs its optimum inside the grid at two sizes or "
            f"budgets. {remedy}"
        )
    # An optimum on the edge only bounds the law, so it cannot open up a second direction.
    places = Extent.of(list(found)).logs
    x = (places - inside.centre)[:, inside.axes]
    logs = np.log([best.value for best in found.values()])
    errors = np.hypot([best.error for best in found.values()], _SCATTER)
    sides = np.array([_SIDES[best.edge] for best in found.values()])
    errors[[not inside.covers(place) for place in places]] = np.inf

    def misses(terms: Floats) -> Floats:
        return np.asarray((terms[0] + x @ terms[1:] - logs) / errors)

    def residuals(terms: Floats, prior: float) -> Floats:
        own = misses(terms)
        own[own * sides > 0] *= 0
        return np.append(own, prior * terms[1:] / _USUAL_EXPONENT)

    start = np.append(np.median(logs), np.zeros(x.shape[1]))
    rough = least_squares(residuals, start, loss="soft_l1", args=(0.1,)).x
    freedom = int((sides == 0).sum()) - len(start)
    scale = math.sqrt(np.minimum(misses(rough)[sides == 0] ** 2, 4).sum() / max(freedom, 1))
    terms = least_squares(residuals, rough, loss="cauchy", f_scale=_OUTLIER, args=(scale,)).x
    exponents = dict(zip(inside.axes, map(float, terms[1:]), strict=True))
    return PowerLaw(
        coefficient=math.exp(terms[0] - inside.centre[inside.axes] @ terms[1:]),
        exponents=(exponents.get(0), exponents.get(1)),
        extent=inside,
        is_cut_by_edges=inside.is_line and not Extent(places).is_line,
    )
