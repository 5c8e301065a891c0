"""Ask Optuna for the next point. Its study is told anew each time, so no database is kept."""

import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.stats import qmc

from megasweep.analysis.runs.timing import Floats
from megasweep.sweeps.errors import UsageError
from megasweep.tuning.loss.dimensions import Dimension, Interval, Value, Values
from megasweep.tuning.loss.promise import expected_gains
from megasweep.tuning.trials import Outcome

if TYPE_CHECKING:
    import optuna

_SPREAD_OUT = 4  # the first points are spread evenly, since no model can be fitted to fewer
_ASKED = 60  # points, from which the most promising is taken


class Result(NamedTuple):
    values: Values
    outcome: Outcome
    loss: float | None = None  # at its end, or where it was pruned
    percent: int = 100  # of its steps


def require_optuna() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise UsageError(
            "A search over an interval() needs Optuna, which this Python lacks. In megasweep's "
            'source folder, run `pip install ".[optuna]"`.'
        )


def proposals(
    dimensions: Sequence[Dimension], results: Sequence[Result], seed: Sequence[int]
) -> Iterator[Values]:
    """Yield points without end, the most promising first. The caller skips those that it has.

    The same results and seed give the same points, so an interrupt does not change a search.
    """
    answers = sum(result.outcome != Outcome.UNDER_WAY for result in results)
    if len(results) >= _SPREAD_OUT and answers > 1:
        state = np.random.SeedSequence([*seed, len(results)]).generate_state(1)
        study, distributions = study_of(dimensions, results, int(state[0]))
        asked = (study.ask(distributions).params for _ in range(_ASKED))
        points = [{one.key: _from_optuna(one, a[one.key]) for one in dimensions} for a in asked]
        yield from _by_promise(dimensions, results, points)
    yield {one.key: one.middle for one in dimensions}
    even = qmc.Halton(len(dimensions), seed=np.random.default_rng(seed))
    while True:
        shares = map(float, even.random()[0])
        yield {one.key: one.at(share) for one, share in zip(dimensions, shares, strict=True)}


def _by_promise(
    dimensions: Sequence[Dimension], results: Sequence[Result], points: list[Values]
) -> list[Values]:
    def places(of: Iterable[Values]) -> Floats:
        rows = [[x for one in dimensions for x in one.place(values[one.key])] for values in of]
        return np.array(rows)

    ended = np.array([result.outcome != Outcome.UNDER_WAY for result in results])
    losses = np.array([r.loss if r.outcome == Outcome.FINISHED else np.inf for r in results])
    if np.isinf(losses).all():
        return points
    tried = places(result.values for result in results)
    gains = expected_gains(tried[ended], losses[ended], tried[~ended], places(points))
    return [points[n] for n in np.argsort(-gains, kind="stable")]


def study_of(
    dimensions: Sequence[Dimension], results: Sequence[Result], seed: int
) -> "tuple[optuna.Study, dict[str, optuna.distributions.BaseDistribution]]":
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {one.key: _distribution(one) for one in dimensions}
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, n_ei_candidates=1)
    study = optuna.create_study(direction="minimize", sampler=sampler)
    for result in results:
        if not all(one.holds(result.values[one.key]) for one in dimensions):
            continue
        study.enqueue_trial({one.key: _to_optuna(one, result.values) for one in dimensions})
        trial = study.ask(distributions)
        if result.outcome == Outcome.FINISHED:
            study.tell(trial, result.loss)
        elif result.outcome != Outcome.UNDER_WAY:
            # TPE ignores a trial that is told as failed, and would draw there again. Of the pruned
            # ones it ranks those last that have no loss, as one that diverged or cannot run.
            if result.loss is not None:
                trial.report(result.loss, result.percent)
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return study, distributions


def _distribution(one: Dimension) -> "optuna.distributions.BaseDistribution":
    """Numbers keep their order, so that a result also says something about its neighbours."""
    from optuna import distributions

    if not isinstance(one, Interval):
        if one.is_ordered:
            return distributions.IntDistribution(0, len(one.options) - 1)
        return distributions.CategoricalDistribution(list(one.options))
    if one.unit:
        return distributions.IntDistribution(int(one.low), int(one.high), log=one.is_log)
    return distributions.FloatDistribution(one.low, one.high, log=one.is_log)


def _to_optuna(one: Dimension, values: Values) -> Value:
    if isinstance(one, Interval) or not one.is_ordered:
        return values[one.key]
    return list(one.options).index(values[one.key])


def _from_optuna(one: Dimension, value: Any) -> Value:
    if isinstance(one, Interval):
        return one.rounded(value)
    return list(one.options)[int(value)] if one.is_ordered else str(value)
