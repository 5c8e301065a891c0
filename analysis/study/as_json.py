"""A study as the JSON that docs/loss.md describes."""

from typing import Any

from megasweep.analysis.study import wording
from megasweep.analysis.study.ladders import Ladder, Study
from megasweep.analysis.study.laws import Laws
from megasweep.analysis.study.loss_law import LossLaw
from megasweep.analysis.study.points import DIVERGED
from megasweep.analysis.study.power_laws import PowerLaw
from megasweep.analysis.study.rungs import Rung, Setting

_FIELDS = {"lr": "lr", "batch": "global_batch_size", "loss": "loss"}


def as_json(study: Study) -> dict[str, Any]:
    laws = study.ladders[0].laws
    return {
        "best": [_best(rung, ladder) for ladder in study.ladders for rung in ladder.rungs],
        "laws": _laws(laws),
        "forecasts": [
            vars(forecast) | {"refusals": _renamed(forecast.refusals)}
            for forecast in study.forecasts
        ],
        "refusals": _renamed(laws.refusals),
        "warnings": [text for ladder in study.ladders for text in wording.warnings(ladder)],
        "notes": [
            *wording.study_remarks(study),
            *wording.remarks(study.ladders[0]),
            *wording.law_remarks(laws),
            *(text for one in study.forecasts for text in wording.forecast_remarks(one, laws)),
        ],
    }


def _renamed(reasons: dict[str, str]) -> dict[str, str]:
    return {_FIELDS[name]: reason for name, reason in reasons.items()}


def _whole(value: float | None) -> float | None:
    return int(value) if value is not None and float(value).is_integer() else value


def _setting(rung: Rung, setting: Setting | None) -> dict[str, Any]:
    return {
        "lr": setting and setting.first.lr,
        "global_batch_size": _whole(setting.first.batch) if setting else None,
        "loss": setting.loss
        if setting and setting.losses and setting.outcome != DIVERGED
        else None,
        "settings": rung.others_of(setting) if setting else {},
        "run_ids": [p.run_id for p in setting.points if p.run_id] if setting else [],
    }


def _best(rung: Rung, ladder: Ladder) -> dict[str, Any]:
    optima = {_FIELDS[axis]: rung.optimum(axis) for axis in ("lr", "batch")}
    return {
        "params": _whole(rung.params),
        "tokens": _whole(rung.tokens),
        **_setting(rung, rung.best),
        "ties": [_setting(rung, setting) for setting in rung.ties(ladder.noise)],
        "diverged": [_setting(rung, s) for s in rung.settings if s.outcome == DIVERGED],
        **{f"fitted_{name}": best and best.value for name, best in optima.items()},
        "fitted_loss": rung.lowest_loss,
        "on_edge": {name: best.edge for name, best in optima.items() if best and best.edge},
        "measure": str(ladder.series.measure),
        "series": ladder.series.label,
    }


def _laws(laws: Laws) -> dict[str, Any]:
    return {
        "lr": _power_law(laws.setting("lr")),
        "global_batch_size": _power_law(laws.setting("batch")),
        "loss": laws.loss and _loss_law(laws.loss, len(laws.left_out)),
    }


def _power_law(law: PowerLaw | None) -> dict[str, Any] | None:
    if law is None:
        return None
    return {
        "coefficient": law.coefficient,
        "params_exponent": law.exponents[0],
        "tokens_exponent": law.exponents[1],
        "only_along_ladder": law.extent.is_line,
    }


def _loss_law(law: LossLaw, left_out: int) -> dict[str, Any]:
    of_params, of_tokens = (law.term(axis) or (None, None) for axis in (0, 1))
    return {
        "E": law.floor,
        **dict(zip(("A", "alpha", "B", "beta"), (*of_params, *of_tokens), strict=True)),
        "only_along_ladder": law.extent.is_line,
        "points": len(law.rungs),
        "left_out": left_out,
        "scatter": law.scatter,
        "largest_size_error": law.check.error,
    }
