"""Count the steps of a run whose length is given in samples, and whose batch may grow."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.budget import BUDGET_FIELDS
from megasweep.sweeps.spec.fields import SUFFIXES
from megasweep.sweeps.spec.releases import Release
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.spec.versions import target_of

RAMP, STEP_SCHEDULE = "rampup_batch_size", "step_batch_size_schedule"
LR_PHASES = ("lr_decay", "lr_warmup", "lr_wsd_decay")  # each has an _iters and a _samples flag
# As in conf/config.yaml. Any other value is the user's own, which nothing may replace in silence.
DEFAULT_STEPS, DEFAULT_BATCH = 20, 16
_SAMPLE_FLAGS = [f"{phase}_samples" for phase in ("train", *LR_PHASES)]
_ENTRY = re.compile(r"(\d{1,18}(?:\.\d+)?(?:E\d{1,2})?)([KMBT]?):([1-9]\d{0,9})")

Phases = Sequence[tuple[int, int]]  # the samples after which a batch size begins, and that size


class AutomaticBatch(int):
    """The value chosen for `train.global_batch_size=auto`. A batch-size schedule replaces it."""

    @classmethod
    def covering(cls, gpus: int) -> "AutomaticBatch":
        return cls(math.lcm(DEFAULT_BATCH, gpus))


def with_nulls_filled(config: dict[str, Any]) -> dict[str, Any]:
    """Fill in the keys of `train` that may be null because a Megatron flag decides them."""
    args, train = config["megatron"].get("args"), dict(config["train"])
    if not args or not isinstance(args, dict):
        return config
    if args.get("train_samples") and train.get("train_iters") is None:
        train["train_iters"] = DEFAULT_STEPS
    is_open = isinstance(train.get("global_batch_size"), AutomaticBatch | None)
    if args.get(STEP_SCHEDULE) and is_open:
        train["global_batch_size"] = DEFAULT_BATCH
    return config | {"train": train}


def with_steps_counted(s: Settings) -> Settings:
    """Work out `train_iters` and the final `global_batch_size` from the flags that decide them."""
    args = s.megatron.args
    if all(args.get(flag) is None for flag in (*_SAMPLE_FLAGS, STEP_SCHEDULE)):
        return s
    counts = {
        flag: _count(flag, args[flag]) for flag in _SAMPLE_FLAGS if args.get(flag) is not None
    }
    s = replace(s, megatron=replace(s.megatron, args=args | counts))
    if args.get(STEP_SCHEDULE):
        s = _derived(s, "global_batch_size", _phases(s)[-1][1], DEFAULT_BATCH, STEP_SCHEDULE)
    if args.get("train_samples") is None:
        return s
    steps, _ = steps_and_samples(s, counts["train_samples"])
    if not steps:
        raise UsageError(
            f"megatron.args.train_samples={args['train_samples']} is less than one step of "
            f"train.global_batch_size={s.train.global_batch_size}."
        )
    return _derived(s, "train_iters", steps, DEFAULT_STEPS, "train_samples")


def _count(flag: str, value: Any) -> int:
    """Convert to an integer, since 1e6 is a float to Hydra and Megatron's parser refuses it."""
    if type(value) not in (int, float) or value < 0 or value % 1:
        raise UsageError(f"megatron.args.{flag}={value} is not valid: it should be a count.")
    return int(value)


def _derived(s: Settings, key: str, value: Any, default: int, flag: str) -> Settings:
    if (given := getattr(s.train, key)) not in (value, default):
        raise UsageError(
            f"megatron.args.{flag} makes {key}={value}, but train.{key} is {given}. "
            "Set one of the two to null."
        )
    return replace(s, train=replace(s.train, **{key: value}))


def _phases(s: Settings) -> Phases:
    args = s.megatron.args
    if args.get(STEP_SCHEDULE):
        return _scheduled(str(args[STEP_SCHEDULE]), s.model.seq_length)
    return _ramped(str(args[RAMP]), s.train.global_batch_size) if args.get(RAMP) else ()


@functools.cache
def _scheduled(text: str, seq_length: int) -> Phases:
    entries = [_ENTRY.fullmatch(entry) for entry in text.upper().replace(",", " ").split()]
    phases = sorted(
        (int(float(e[1]) * SUFFIXES[e[2]]) // seq_length, int(e[3])) for e in entries if e
    )
    if len(dict(phases)) < max(len(entries), 1) or phases[0][0]:
        raise UsageError(
            f"megatron.args.{STEP_SCHEDULE}={text} is not valid: it should be TOKENS:BATCH pairs "
            "that start at 0 and are a sample or more apart, such as 0:256,1B:512."
        )
    return phases


@functools.cache
def _ramped(text: str, final: int) -> Phases:
    numbers = [int(word) for word in re.findall(r"-?\d+", text)]
    first, rise, samples = numbers if len(numbers) == 3 else (0, 0, 0)
    if min(first, rise, samples) < 1 or first >= final or (final - first) % rise:
        raise UsageError(
            f"megatron.args.{RAMP}={text} is not valid: it should be [FIRST,RISE,SAMPLES], whose "
            f"rises lead exactly to train.global_batch_size={final}."
        )
    rises = (final - first) // rise
    return list({-(-n * samples // rises): first + n * rise for n in range(rises + 1)}.items())


def is_stepped(s: Settings) -> bool:
    """Whether Megatron gets a step schedule. A ramp becomes one for 0.18 and later."""
    args = s.megatron.args
    return bool(
        args.get(STEP_SCHEDULE) or (args.get(RAMP) and target_of(s).release >= Release(0, 18))
    )


def steps_and_samples(s: Settings, budget: int) -> tuple[int, int]:
    """Return the steps and samples taken. Only a step schedule completes its last batch."""
    phases, steps, consumed = _phases(s), 0, 0
    last = budget if is_stepped(s) or not phases else min(phases[-1][0], budget) + 1
    ends = [min(begin, last) for begin, _ in phases[1:]] + [last]
    for (_, size), end in zip(phases, ends, strict=False):
        more = max(-((consumed - end) // size), 0)
        steps, consumed = steps + more, consumed + more * size
    rest = max(budget - consumed, 0) // s.train.global_batch_size
    return steps + rest, consumed + rest * s.train.global_batch_size


def batch_sizes(s: Settings) -> Sequence[int]:
    """Return every global batch size that a layout has to divide, with the final one first."""
    args = s.megatron.args
    if not args or args.get("decrease_batch_size_if_needed"):
        return (s.train.global_batch_size,)
    return (s.train.global_batch_size, *(size for _, size in _phases(s)))


def full_steps(s: Settings) -> float:
    """Return the run's length, in steps of its final batch size."""
    samples = s.megatron.args.get("train_samples")
    if isinstance(samples, int) and _phases(s):
        return samples / s.train.global_batch_size
    return s.train.train_iters


def full_tokens(s: Settings) -> int:
    """Return the tokens of the full job, which a short run may only stand for."""
    return s.job_tokens or round(full_steps(s) * s.train.global_batch_size) * s.model.seq_length


def job_steps(s: Settings) -> float:
    return full_tokens(s) / (s.train.global_batch_size * s.model.seq_length)


def schedule_flags(s: Settings) -> dict[str, Any]:
    """Megatron refuses `train_iters` and `global_batch_size` beside the flags that decide them."""
    flags: dict[str, Any] = dict.fromkeys(BUDGET_FIELDS)  # they have become other flags by now
    if s.megatron.args.get("train_samples"):
        flags["train_iters"] = None
    if is_stepped(s):
        flags[STEP_SCHEDULE] = " ".join(
            f"{n * s.model.seq_length}:{size}" for n, size in _phases(s)
        )
        # Otherwise a validation batch would be one micro-batch a replica, and differ by layout.
        flags |= {"global_batch_size": None, "eval_global_batch_size": s.train.global_batch_size}
    return flags


def in_steps(s: Settings) -> Settings:
    """Return the same job counted in steps of its final batch size, so that it can be shortened."""
    no_budget: dict[str, Any] = dict.fromkeys(BUDGET_FIELDS)
    s = replace(s, train=replace(s.train, **no_budget))
    given, batch = s.megatron.args, s.train.global_batch_size
    if not given.get("train_samples"):
        return s
    args = {k: v for k, v in given.items() if k not in (*_SAMPLE_FLAGS, RAMP, STEP_SCHEDULE)}
    steps = {
        f"{phase}_iters": -(-samples // batch)
        for phase in LR_PHASES
        if isinstance(samples := given.get(f"{phase}_samples"), int) and samples
    }
    train = replace(s.train, lr_warmup_iters=steps.pop("lr_warmup_iters", 0))
    if train.lr_warmup_iters >= steps.get("lr_decay_iters", train.train_iters):
        steps["lr_decay_iters"] = train.lr_warmup_iters + 1  # both were rounded to one step
    return replace(s, train=train, megatron=replace(s.megatron, args=args | steps))
