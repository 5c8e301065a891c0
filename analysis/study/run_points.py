"""A study's points from the runs of sweeps and logs."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from megasweep.analysis.comparing.axes import varying
from megasweep.analysis.comparing.configurations import grouped, settings_key, shapes_training
from megasweep.analysis.formats import plain
from megasweep.analysis.runs.compared_run import SEED, ComparedRun
from megasweep.analysis.study.points import DIVERGED, FINISHED, Point, Series
from megasweep.analysis.study.rungs import by_size_and_budget
from megasweep.analysis.study.scores import Measure, fair_measure, final_loss
from megasweep.sweeps.spec.flag_effects import effect_of_setting

LR, BATCH = "train.lr", "train.global_batch_size"
# Runs that differ in one of these have losses on different scales.
_SCALE = re.compile(
    r"data\.path|train\.split|model\.(seq_length|vocab_size)"
    r"|megatron\.args\.(\w*data_(args_)?path|tokenizer_(type|model)|sft|eod_mask_loss)"
)
_NOT_CHOSEN = (SEED, LR, BATCH, "train.train_iters", "megatron.args.train_samples")
_ROUNDING, _MOST_ROUNDING = 0.01, 0.1


def can_be_studied(run: ComparedRun) -> bool:
    return bool(run.params and _budget(run))


def run_series(runs: Iterable[ComparedRun]) -> list[Series]:
    usable = [run for run in runs if can_be_studied(run) and not run.is_past]
    alike = list(grouped(usable, lambda run: settings_key(_scale(run))).values())
    scales = [_scale(own[0]) for own in alike]
    keys = varying(scales)
    return [
        _series(own, ", ".join(f"{key}={plain(scale.get(key)) or 'none'}" for key in keys))
        for own, scale in zip(alike, scales, strict=True)
    ]


def varies_training(runs: Iterable[ComparedRun]) -> bool:
    """Whether some runs of one model and budget are trained differently, and not just split so."""
    by_point = {_point(run): run for run in runs if can_be_studied(run)}

    def way(point: Point) -> str:
        own = {k: v for k, v in point.others.items() if effect_of_setting(k) == "training"}
        return settings_key(own | {LR: point.lr, BATCH: point.batch})

    return any(
        len(set(map(way, own))) > 1
        for points in by_size_and_budget(list(by_point))
        for own in grouped(points, lambda p: settings_key(_scale(by_point[p]))).values()
    )


def _scale(run: ComparedRun) -> dict[str, Any]:
    """A model of experts follows another law than a dense one with as many parameters."""
    own = {key: value for key, value in run.settings.items() if _SCALE.fullmatch(key)}
    return own | {"experts": bool(run.settings.get("model.num_experts"))}


def _series(runs: list[ComparedRun], label: str) -> Series:
    points = {run: _point(run) for run in runs}

    def training(run: ComparedRun) -> object:
        point = points[run]
        seed = run.run_id if run.seed is None else run.seed
        return point.tokens, point.lr, point.batch, settings_key(point.others), seed

    # Other layouts and precisions of one training are no new samples of it.
    chosen = (
        min(own, key=lambda run: (points[run].outcome != FINISHED, run.simplicity))
        for own in grouped(runs, training).values()
    )
    by_point = {points[run]: run for run in chosen}
    finished = [point for point in by_point if point.outcome == FINISHED]
    measures = {fair_measure([by_point[p] for p in own]) for own in by_size_and_budget(finished)}
    measure = Measure.TRAINING if Measure.TRAINING in measures else Measure.VALIDATION
    return Series(
        points=[_scored(point, run, measure) for point, run in by_point.items()],
        measure=measure,
        label=label,
        is_mock=all(run.arguments.get("mock_data") == "True" for run in runs if run.arguments)
        and any(run.arguments for run in runs),
    )


def _point(run: ComparedRun) -> Point:
    tokens = _budget(run)
    has_blown_up = run.status in (DIVERGED, "nan") or run.did_not_train
    return Point(
        name=run.name,
        run_id=run.run_id,
        params=run.params or 0,
        tokens=tokens,
        lr=run.settings.get(LR) or None,
        batch=run.settings.get(BATCH),
        outcome=DIVERGED if has_blown_up else FINISHED if run.completed else run.status,
        others={
            key: value
            for key, value in run.settings.items()
            if shapes_training(key) and key not in _NOT_CHOSEN
        },
        token_slack=min(max(_ROUNDING, run.tokens_per_step / tokens), _MOST_ROUNDING),
    )


def _scored(point: Point, run: ComparedRun, measure: Measure) -> Point:
    if point.outcome != FINISHED:
        return point
    loss = final_loss(run, measure)
    return replace(point, loss=loss, outcome=FINISHED if loss else "no loss")


def _budget(run: ComparedRun) -> int:
    """Return the tokens that a run trained on, or would have if it had finished."""
    if run.completed:
        return run.tokens or 0
    if samples := run.settings.get("megatron.args.train_samples"):
        return int(float(samples)) * int(run.settings.get("model.seq_length", 0))
    steps = run.settings.get("train.train_iters") or run.arguments.get("train_iters", "")
    return int(steps) * run.tokens_per_step if str(steps).isdecimal() else run.job_tokens or 0
