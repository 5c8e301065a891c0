"""Work out a run's steps from a budget of tokens, and the schedule that follows its length."""

import math
from collections.abc import Container, Iterable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from megasweep.sweeps.config.trees import Tree
from megasweep.sweeps.errors import UsageError, only_for_megatron
from megasweep.sweeps.rules.training import budget_tokens
from megasweep.sweeps.spec.budget import BUDGET_FIELDS
from megasweep.sweeps.spec.datasets import read_blend
from megasweep.sweeps.spec.flag_effects import ARGS
from megasweep.sweeps.spec.schedule import (
    DEFAULT_STEPS,
    LR_PHASES,
    RAMP,
    STEP_SCHEDULE,
    full_steps,
    steps_and_samples,
    with_steps_counted,
)
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.workloads.scope import covers

_LENGTHS = ("tokens", "tokens_per_parameter")
_NEEDS_SAMPLES = (RAMP, STEP_SCHEDULE, *(f"{phase}_samples" for phase in LR_PHASES))
_USUAL_WSD_DECAY = 0.2
_UNSET = {"train_iters": DEFAULT_STEPS, "eval_iters": 2}  # as in conf/config.yaml


def without_rivals(config: Tree, overridden: Container[str]) -> Tree:
    """Take out the values that a budget decides. Only a file's gives way, to a typed budget."""
    train, args = dict(config["train"]), config["megatron"].get("args")
    given = [name for name in BUDGET_FIELDS if train.get(name) is not None]
    if not given or not isinstance(args, dict):
        return config
    args = dict(args)

    def is_typed(name: str) -> bool:
        spellings = (f"train.{name}", ARGS + name, ARGS + name.replace("_", "-"))
        return any(key in overridden for key in spellings)

    if len(lengths := [name for name in _LENGTHS if name in given]) > 1:
        if len(untyped := [name for name in lengths if not is_typed(name)]) != 1:
            raise _clash("tokens", "tokens_per_parameter", "train.")
        train[untyped[0]] = None
        given.remove(untyped[0])
    for name in given:
        for rival in BUDGET_FIELDS[name]:
            home, prefix = (train, "train.") if rival in train else (args, ARGS)
            is_in_a_file = home.get(rival) != _UNSET.get(rival) and not is_typed(name)
            if home.get(rival) is not None and (is_typed(rival) or is_in_a_file):
                raise _clash(name, rival, prefix)
            args.pop(rival, None)
            if home is train:
                train[rival] = _UNSET.get(rival)
    return config | {"train": train, "megatron": config["megatron"] | {"args": args}}


def _clash(name: str, rival: str, prefix: str) -> UsageError:
    return UsageError(
        f"train.{name} and {prefix}{rival} decide the same thing. Keep one of the two: "
        f"train.{name}=null or {prefix}{rival}=null takes the other away."
    )


def with_budget(s: Settings) -> Settings:
    """Turn the settings in `BUDGET_FIELDS` into Megatron's own, which alone enter a run's id."""
    if not s.workload.is_predicted:
        return _for_another_workload(s)
    if tokens := budget_tokens(s):
        s = _with_length(s, tokens)
    return _with_wsd_decay(_with_evaluations(s))


def _for_another_workload(s: Settings) -> Settings:
    """Count the steps of a program that takes them. Any other is rejected as not using tokens."""
    if name := next((n for n in BUDGET_FIELDS if n != "tokens" and getattr(s.train, n)), None):
        raise only_for_megatron(f"train.{name}", s.workload.name)
    uses = s.workload.uses()
    if "train.tokens" in uses and not s.train.tokens:
        raise UsageError("The command has {tokens}, so it needs a budget, such as train.tokens=1B.")
    if not (s.train.tokens and covers(uses, "train.train_iters")):
        return s
    if unused := [
        k for k in ("train.global_batch_size", "model.seq_length") if not covers(uses, k)
    ]:
        raise UsageError(
            f"train.tokens cannot be counted in steps, since workload={s.workload.name} does not "
            f"use {' or '.join(unused)}. Pass that on too, or give train.train_iters."
        )
    return _with_length(s, s.train.tokens)


def _rounded(amount: Fraction, unit: int) -> int:
    """Round to the nearest multiple of `unit` above 0. A half goes up."""
    return unit * max(int(amount / unit + Fraction(1, 2)), 1)


def _with_length(s: Settings, tokens: int) -> Settings:
    train, args = s.train, s.megatron.args
    batch, wanted = train.global_batch_size, Fraction(tokens, s.model.seq_length)
    # The last step has to be logged, and the evaluations have to be whole steps apart.
    stride = math.lcm(train.log_interval, train.evals or 1)
    if wanted < stride * max(batch, train.common_batch_size or 0):
        raise _too_few(s, tokens, stride)
    if train.common_batch_size:
        wanted = Fraction(_rounded(wanted, stride * train.common_batch_size))
    steps = _rounded(wanted / batch, stride)
    if not any(map(args.get, _NEEDS_SAMPLES)):
        return replace(s, train=replace(train, train_iters=steps))
    is_growing = args.get(RAMP) or args.get(STEP_SCHEDULE)
    samples = _samples_of_a_ramp(s, _rounded(wanted, 1)) if is_growing else steps * batch
    return with_steps_counted(_with_flag(s, "train_samples", samples))


def _too_few(s: Settings, tokens: int, stride: int) -> UsageError:
    """Rounding up would multiply the budget."""
    train = s.train
    is_common = (train.common_batch_size or 0) > train.global_batch_size
    batch = "common_batch_size" if is_common else "global_batch_size"
    causes = [name for name in ("log_interval", "evals") if (getattr(train, name) or 1) > 1]
    return UsageError(
        f"train.{'tokens' if train.tokens else 'tokens_per_parameter'} gives {s.model.name} "
        f"{tokens:,} tokens, which is less than {f'{stride:,} steps' if causes else 'one step'} of "
        f"train.{batch}={getattr(train, batch)} x model.seq_length={s.model.seq_length}"
        + "".join(f", as train.{name}={getattr(train, name)} needs" for name in causes)
        + "."
        + " Commas sweep, so write a million as 1M or 1_000_000." * (train.tokens in range(1000))
    )


def _samples_of_a_ramp(s: Settings, samples: int) -> int:
    """Add what it takes to end on a logged step, and to keep a blend from running out."""
    steps, consumed = steps_and_samples(s, samples)
    unlogged = -steps % s.train.log_interval
    is_blend = s.data.path and len(read_blend(s.data.path).argv) > 1
    return consumed + unlogged * s.train.global_batch_size if unlogged or is_blend else samples


def _with_evaluations(s: Settings) -> Settings:
    train, changes = s.train, dict[str, Any]()
    if train.evals:
        if train.evals > train.train_iters:
            raise UsageError(
                f"train.evals={train.evals} is more than the run's {train.train_iters} steps."
            )
        changes["eval_interval"] = train.train_iters // train.evals
    if train.eval_tokens:
        batch = _validation_batch(s)
        unit = train.common_batch_size or batch
        samples = _rounded(Fraction(train.eval_tokens, s.model.seq_length), unit)
        changes["eval_iters"] = _rounded(Fraction(samples, batch), 1)
    return replace(s, train=replace(train, **changes)) if changes else s


def _validation_batch(s: Settings) -> int:
    own = s.megatron.args.get("eval_global_batch_size")
    return own if isinstance(own, int) and own > 0 else s.train.global_batch_size


def _with_wsd_decay(s: Settings) -> Settings:
    """Megatron refuses WSD without the length of its decay, so that has a default."""
    args = s.megatron.args
    has_length = any(args.get(flag) is not None for flag in BUDGET_FIELDS["lr_wsd_decay_fraction"])
    if s.train.lr_decay_style != "WSD" or has_length:
        return s
    unit = "samples" if args.get("train_samples") else "iters"
    length = args.get(f"lr_decay_{unit}") or args.get("train_samples") or s.train.train_iters
    if not isinstance(length, int):
        return s  # Megatron's parser refuses it
    share = s.train.lr_wsd_decay_fraction or _USUAL_WSD_DECAY
    return _with_flag(s, f"lr_wsd_decay_{unit}", max(round(share * length), 1))


def _with_flag(s: Settings, flag: str, value: Any) -> Settings:
    return replace(s, megatron=replace(s.megatron, args=s.megatron.args | {flag: value}))


def unequal_batches(points: Iterable[Settings]) -> list[str]:
    """Warn where one budget's batch sizes would give losses that cannot be compared."""
    rungs: dict[object, dict[int, Settings]] = {}
    for s in points:
        if s.workload.is_predicted and not s.train.common_batch_size and budget_tokens(s):
            rungs.setdefault((s.model, budget_tokens(s)), {})[s.train.global_batch_size] = s
    unequal = [rung for rung in rungs.values() if len(set(map(_samples_seen, rung.values()))) > 1]
    if not unequal:
        return []
    fixes = [f"train.common_batch_size={math.lcm(*(batch for rung in unequal for batch in rung))}"]
    trains = [(s.train, s.model.seq_length) for rung in unequal for s in rung.values()]
    if any(train.eval_iters and not train.eval_tokens for train, _ in trains):
        most = max(train.eval_iters * train.global_batch_size * length for train, length in trains)
        fixes.append(f"train.eval_tokens={most}")
    if any(train.eval_interval and not train.evals for train, _ in trains):
        fixes.append("train.evals=N in place of train.eval_interval")
    return [
        "the batch sizes of one budget end at other tokens, or are validated on other samples; "
        f"to compare their losses, give {' and '.join(fixes)}"
    ]


def _samples_seen(s: Settings) -> tuple[int, int, int]:
    """Return the samples of training, of a validation, and of those before the last one."""
    train = s.train
    each = train.eval_iters * _validation_batch(s)
    earlier = train.train_iters // train.eval_interval if train.eval_interval else 0
    return round(full_steps(s) * train.global_batch_size), each, earlier * each
