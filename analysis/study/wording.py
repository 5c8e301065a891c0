"""A study's findings as the cells and sentences that the terminal and the report share."""

from collections import Counter
from collections.abc import Iterator

from megasweep.analysis.comparing.configurations import grouped
from megasweep.analysis.formats import abbreviated, count, percent, plain, significant
from megasweep.analysis.study.ladders import Ladder, Study
from megasweep.analysis.study.laws import Forecast, Laws
from megasweep.analysis.study.loss_law import LossLaw
from megasweep.analysis.study.points import DIVERGED, FINISHED
from megasweep.analysis.study.power_laws import PowerLaw
from megasweep.analysis.study.rungs import AXES, Rung, Setting

_VARIABLES = ("params", "tokens")
_MOST_NAMED = 3
_FEWEST_FOR_BOTH = 9
_FAR = 10  # times the largest size or budget
_WAITING = ("pending", "running")


def rung_name(rung: Rung) -> str:
    return f"{abbreviated(rung.params)} parameters and {abbreviated(rung.tokens)} tokens"


def setting_text(rung: Rung, setting: Setting) -> str:
    """Name the rate, and whatever else differs within the rung."""
    point = setting.first
    has_batches = len({one.first.batch for one in rung.settings}) > 1
    parts = [f"lr={point.lr:.3g}"] if point.lr else []
    parts += [f"global_batch_size={point.batch:.0f}"] if point.batch and has_batches else []
    for key, value in rung.others_of(setting).items():
        shown = f"{value:.3g}" if isinstance(value, float) else plain(value)
        parts.append(f"{key.rpartition('.')[2]}={shown or 'none'}")
    return " ".join(parts)


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return "; ".join(names[:_MOST_NAMED]) + f"; and {more:,} more" * (more > 0)


def _optimum_text(rung: Rung, axis: str) -> str:
    if not (best := rung.optimum(axis)):
        return ""
    value = f"{best.value:.2g}" if axis == "lr" else f"{best.value:,.0f}"
    return value + {None: "", "lowest": " or less", "highest": " or more"}[best.edge]


def _runs_text(rung: Rung) -> str:
    outcomes = Counter(point.outcome for setting in rung.settings for point in setting.points)
    ordered = sorted(outcomes.items(), key=lambda item: item[0] != FINISHED)
    return ", ".join(f"{amount:,} {outcome}" for outcome, amount in ordered)


def best_columns(ladder: Ladder) -> dict[str, list[str]]:
    """Return the table of best settings, by column. A title that starts with `>` is a figure's."""
    rungs = ladder.rungs
    columns = {
        ">parameters": [abbreviated(rung.params) for rung in rungs],
        ">tokens": [abbreviated(rung.tokens) for rung in rungs],
        "best setting": [setting_text(r, r.best) if r.best else "none" for r in rungs],
        ">loss": [f"{rung.best.loss:.4f}" if rung.best else "" for rung in rungs],
        "ties with": [_some([setting_text(r, s) for s in r.ties(ladder.noise)]) for r in rungs],
        ">fitted lr": [_optimum_text(rung, "lr") for rung in rungs],
        ">fitted batch": [_optimum_text(rung, "batch") for rung in rungs],
        "runs": [_runs_text(rung) for rung in rungs],
    }
    return {title: cells for title, cells in columns.items() if any(cells)}


def warnings(ladder: Ladder) -> Iterator[str]:
    """Yield what makes a best setting doubtful."""
    for axis, name in AXES.items():
        edges = [(rung, best.edge) for rung in ladder.rungs if (best := rung.optimum(axis))]
        for edge, wider in (("lowest", "lower"), ("highest", "higher")):
            if rungs := [rung for rung, own in edges if own == edge]:
                is_all = len(rungs) == len(ladder.rungs) > 1
                where = "every size and budget" if is_all else _some(list(map(rung_name, rungs)))
                yield f"The best {name} is on the grid's edge at {where}. Add {wider} values."
    both = (rung for rung in ladder.rungs if len(rung.swept_axes) == len(AXES))
    if sparse := [rung_name(rung) for rung in both if len(rung.settings) < _FEWEST_FOR_BOTH]:
        yield (
            f"Fewer than {_FEWEST_FOR_BOTH} settings cover both the rate and the batch at "
            f"{_some(sparse)}. The optimum there, and a law through it, may be far off."
        )
    points = [(r, s, p) for r in ladder.rungs for s in r.settings for p in s.points]
    lost = {(r, s): None for r, s, point in points if point.outcome == DIVERGED}
    if lost:
        names = [f"{setting_text(r, s) or s.first.name} at {rung_name(r)}" for r, s in lost]
        yield f"{count(len(lost), 'setting')} diverged: {_some(names)}."
    if waiting := sum(point.outcome in _WAITING for *_, point in points):
        yield f"{count(waiting, 'run')} may still change this."
    if ladder.series.is_mock:
        yield "These runs trained on mock data, so their losses say nothing about real text."


def remarks(ladder: Ladder) -> Iterator[str]:
    """Yield how the runs were compared."""
    if ladder.has_rivals:
        text = f"Runs are compared on the {ladder.series.measure}, at equal tokens."
        if ladder.noise:
            yield f"{text} A seed moves it by {percent(ladder.noise.share)}, which decides ties."
        else:
            yield f"{text} One seed shows no noise, so nothing ties; repeats=3 measures it."
    for rungs in grouped(ladder.rungs, lambda rung: rung.params).values():
        batches = [{s.first.batch for s in rung.settings} for rung in rungs]
        steps = {round(r.tokens / (r.settings[0].first.batch or 1)) for r in rungs}
        if len(rungs) > 1 and len(steps) == 1 and all(len(own) == 1 for own in batches):
            yield (
                "Each batch size trained on another number of tokens, so they are not compared "
                "with each other. train.tokens gives them the same budget."
            )
            break


def law_lines(laws: Laws) -> Iterator[str]:
    for axis, name in AXES.items():
        if law := laws.setting(axis):
            yield f"Best {name} = {_power_text(law)}"
    if laws.loss:
        yield f"Loss = {_loss_text(laws.loss)}"


def _power_text(law: PowerLaw) -> str:
    powers = zip(_VARIABLES, law.exponents, strict=True)
    terms = [f"{name}^{exponent:z.3f}" for name, exponent in powers if exponent is not None]
    return " x ".join([f"{law.coefficient:.4g}", *terms]) + _only_along(law)


def _loss_text(law: LossLaw) -> str:
    terms = [
        f"{term.coefficient:.4g} / {name}^{term.exponent:.3f}"
        for axis, name in enumerate(_VARIABLES)
        if (term := law.term(axis))
    ]
    return " + ".join([f"{law.floor:.3f}", *terms]) + _only_along(law)


def _only_along(law: LossLaw | PowerLaw) -> str:
    return ", only along this ladder" if law.extent.is_line else ""


def law_remarks(laws: Laws) -> Iterator[str]:
    if law := laws.loss:
        largest = "budget" if law.extent.leading else "size"
        yield (
            f"The loss law is fitted to {len(law.rungs):,} pairs of size and budget, which lie "
            f"about {percent(round(law.scatter, 5))} from it. Fitted without the largest "
            f"{largest}, it misses that by {percent(round(law.check.error, 5))}."
        )
    if laws.left_out:
        yield (
            "Left out, since their best loss is far above what the others imply: "
            f"{_some(list(map(rung_name, laws.left_out)))}."
        )
    yield from _partial_grid_remarks(laws)
    for name, reason in laws.refusals.items():
        if name == "loss" or any(rung.optimum(name) for rung in laws.rungs):
            yield reason


def _partial_grid_remarks(laws: Laws) -> Iterator[str]:
    fitted = set(laws.loss.rungs if laws.loss else ())

    def fate(rung: Rung) -> str:
        if rung not in fitted:
            return "left out of the loss law"
        if laws.partial_grids[rung] is None:
            return "fitted as it is, so the loss law may be too high"
        return "lowered by what a full grid should gain"

    for text, rungs in grouped(laws.partial_grids if fitted else (), fate).items():
        gains = (laws.partial_grids[rung] or 0 for rung in rungs if rung in fitted)
        most = f", up to {percent(round(gain, 5))}" if (gain := max(gains, default=0)) else ""
        names = _some(list(map(rung_name, rungs)))
        yield f"Fewer settings were swept at {names}. The loss there is {text}{most}."


def forecast_sentence(forecast: Forecast) -> str:
    parts = [f"lr={forecast.lr:.3g}"] if forecast.lr else []
    if forecast.global_batch_size:
        parts.append(f"global_batch_size={forecast.global_batch_size}")
    if forecast.loss:
        interval = f"{forecast.loss_low:.3f} to {forecast.loss_high:.3f}"
        parts.append(f"a loss of {forecast.loss:.3f} ({interval})")
    place = f"{abbreviated(forecast.params)} parameters and {abbreviated(forecast.tokens)} tokens"
    return f"At {place}: {', '.join(parts) or 'no forecast'}."


def forecast_remarks(forecast: Forecast, laws: Laws) -> Iterator[str]:
    factors = forecast.params_factor, forecast.tokens_factor
    if len(forecast.refusals) <= len(AXES) and factors[0] and factors[1]:
        yield (
            f"That is {significant(factors[0])} times the largest size and "
            f"{significant(factors[1])} times the largest budget that were fitted."
            + " So far out, even the interval is a guess: add a larger size."
            * (max(factors[0], factors[1]) > _FAR)
        )
    names = {**AXES, "loss": "loss"}
    own = (item for item in forecast.refusals.items() if item[0] not in laws.refusals)
    for reason, refused in grouped(own, lambda item: item[1]).items():
        yield f"There is no forecast of the {' or '.join(names[n] for n, _ in refused)}. {reason}"
    batches = {s.first.batch for rung in laws.rungs for s in rung.settings}
    if forecast.lr and not forecast.global_batch_size and all(batches):
        low, high = (f"{pick(filter(None, batches)):,.0f}" for pick in (min, max))
        yield f"The rate holds for the batch sizes tried: {low}{f' to {high}' * (low != high)}."


def study_remarks(study: Study) -> Iterator[str]:
    yield from study.notes
    if len(study.ladders) > 1:
        yield (
            f"The runs fall into {len(study.ladders)} series, whose losses are not comparable."
            + f" The forecasts are for {study.ladders[0].series.label}." * bool(study.targets)
        )
