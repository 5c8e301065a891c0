"""Turn a sweep into the short runs that diagnose it, with their references and twins."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from megasweep.sweeps.arithmetic import divisors
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.plan import Plan, plan_settings
from megasweep.sweeps.planning.short_runs import pinned, shortened
from megasweep.sweeps.spec.flag_effects import effects_of
from megasweep.sweeps.spec.layout import AXES, Layout
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.spec.settings import Settings

_STEPS, _FP8_STEPS = 3, 6  # delayed scaling takes three to find its scales
# Attention's logits then have a standard deviation of 2. Near 0, it would not matter where a head
# looks, and so a fault there would not show.
_SHARP_LOGITS = 2
# These delay the first update, make sound layouts differ, or hide a step from its hooks.
_SWITCHED_OFF = re.compile(
    r"lr_(warmup|decay|wsd)_\w+|moe_router_force_(load_balancing|biased)"
    r"|moe_input_jitter_eps|\w*cuda_graph\w*|dataloader_type"
)
_OF_A_SPLIT = re.compile(r"parallel|pipeline|overlap|fsdp|distributed_optimizer|comm|deepep|p2p")
_OF_16_BITS = re.compile(r"bf16|fp16|loss_scale|precision_aware|_dtype$|grouped_gemm|flash")
_AXES_OF_16_BITS = ("precision_aware_optimizer", "optimizer_offload")


@dataclass(frozen=True)
class Diagnosis:
    """The dicts map run ids to run ids."""

    plan: Plan
    references: dict[str, str]  # to the least split run without FP8; a reference maps to itself
    peers: dict[str, str]  # to the same layout under the first checkout, image or environment
    twins: dict[str, str]  # to the same run without FP8, from a sharp start, in fp32 if it can
    changes: list[str]  # the settings that are not the sweep's own


def plan_diagnosis(sweep: Plan, *, keeps_init: bool, with_twins: bool) -> Diagnosis:
    sweep.require_runs()
    for run in sweep.runs:
        run.require_megatron("diagnose")
    given = list(sweep.points.values())
    first = given[0][0]
    if first.rehearse:
        raise UsageError("diagnose runs the real layouts, so it takes no rehearse=true.")
    steps = _FP8_STEPS if any(s.fp8.recipe for s, _ in given) else _STEPS
    subjects = [_for_diagnosis(pinned(s, at), steps) for s, at in given]
    sharpened = (lambda s: s) if keeps_init else _sharpened
    # A sharp start magnifies a flipped route or an FP8 rounding until it hides any fault.
    subjects = [s if s.model.num_experts or s.fp8.recipe else sharpened(s) for s in subjects]
    points = _Points(subjects[0])
    references, peers, twins = {}, {}, dict[str, str]()
    for subject in subjects:
        if not (own := points.add(subject)):
            plan_settings([subject]).require_runs()
        peer = replace(subject.with_trainer_of(subjects[0]), env=subjects[0].env)
        reference = _least_split(peer, points)
        references[own] = references[points.add(reference)] = points.add(reference)
        if points.add(peer) not in ("", own):
            peers[own], references[points.add(peer)] = points.add(peer), references[own]
        sides = subject, reference, peer
        for twin_of in [_in_fp32, _without_fp8] if with_twins else []:
            if all(points.fits(sharpened(twin_of(side))) for side in sides):
                twins |= {points.add(s): points.add(sharpened(twin_of(s))) for s in sides}
                break
    if all(own == reference for own, reference in references.items()):
        raise UsageError(
            "There is nothing to diagnose, since this is the least split layout already. Give a "
            "split one, such as gpus=2, an FP8 recipe, or two values of megatron.path or image."
        )
    plan = replace(
        plan_settings(points.chosen.values(), starts_from=subjects[0]),
        rejected=sweep.rejected,
        config_warnings=sweep.config_warnings,
    )
    changes = (c for (s, _), own in zip(given, subjects, strict=True) for c in _changes(s, own))
    return Diagnosis(plan, references, peers, twins, list(dict.fromkeys(changes)))


class _Points:
    """The chosen settings by their run's id. Each has one layout and one seed."""

    def __init__(self, first: Settings) -> None:
        self.chosen: dict[str, Settings] = {}
        self._plan = functools.partial(plan_settings, starts_from=first)
        self._runs: dict[str, list[Run]] = {}

    def runs_of(self, settings: Settings) -> list[Run]:
        if (key := repr(settings)) not in self._runs:
            self._runs[key] = self._plan([settings]).runs
        return self._runs[key]

    def fits(self, settings: Settings) -> bool:
        return any(map(_fits, self.runs_of(settings)))

    def add(self, settings: Settings) -> str:
        """Return the run's id, which is empty if the rules reject it."""
        for run in self.runs_of(settings):
            self.chosen.setdefault(run.id, settings)
            return run.id
        return ""


def _fits(run: Run) -> bool:
    return run.pred_fits in (None, "yes")


def _for_diagnosis(s: Settings, steps: int) -> Settings:
    s = shortened(s, steps)
    args = {k: v for k, v in s.megatron.args.items() if not _SWITCHED_OFF.fullmatch(k)}
    return replace(
        s,
        parity=not (args.get("load") or args.get("pretrained_checkpoint")),
        repeats=1,
        job_tokens=None,  # its recorded steps are too slow to stand for the job's
        train=replace(
            s.train,
            lr_warmup_iters=0,
            lr_decay_style="constant",
            attention_dropout=0.0,
            hidden_dropout=0.0,
        ),
        megatron=replace(s.megatron, args=args),
        env={"MEGASWEEP_FP8_INTERVAL": "1", "MEGASWEEP_AUDIT_STEPS": "1"} | s.env,
        launcher=replace(s.launcher, wait=True),
    )


def _sharpened(s: Settings) -> Settings:
    """A run without a shared start has weights of its own."""
    std = max(s.model.init_method_std, round(math.sqrt(_SHARP_LOGITS / s.model.hidden_size), 3))
    return replace(s, model=replace(s.model, init_method_std=std)) if s.parity else s


def _changes(given: Settings, own: Settings) -> Iterator[str]:
    if given.parity is False and own.parity:
        yield "parity=true"
    for section in ("model", "train"):
        before, after = vars(getattr(given, section)), vars(getattr(own, section))
        changed = (k for k in before if before[k] != after[k] and k != "micro_batch_size")
        yield from (f"{section}.{key}={after[key]}" for key in changed)
    before, after = given.megatron.args, own.megatron.args
    yield from (f"~megatron.args.{flag}" for flag in before if flag not in after)
    yield from (f"+megatron.args.{k}={v}" for k, v in after.items() if before.get(k) != v)


def _without(s: Settings, flags: re.Pattern[str]) -> Settings:
    """Leave out FP8, and those of `flags` that only change how the same thing is computed."""
    args = {
        flag: value
        for flag, value in s.megatron.args.items()
        if not (flags.search(flag) or re.search("fp8|fp4", flag))
        or effects_of(flag, value).affects in ("model", "data")
    }
    no_fp8 = replace(s.fp8, name="none", format=None, recipe=None)
    return replace(s, fp8=no_fp8, megatron=replace(s.megatron, args=args))


def _least_split(s: Settings, points: _Points) -> Settings:
    """Return the same training, without FP8, on the fewest GPUs that it is predicted to fit."""
    axes = [axis for axis in AXES if axis != "micro_batch_size"]
    plain = replace(_without(s, _OF_A_SPLIT), model=s.model.without_bars())
    plain = plain.pinned_to(Layout(gpus=1, dp=None, tp=1, pp=1), axes)
    free = dict.fromkeys(("tp", "pp", "ep"), ("auto",)) | {"recompute": ("none", "full")}
    free |= dict.fromkeys(("sp", "distributed_optimizer"), ("usual",))
    for gpus in divisors(s.gpus[0]):
        choices = plain.with_axes(gpus=(gpus,), **free) if gpus > 1 else plain
        if runs := list(filter(_fits, points.runs_of(choices))):
            least = min(runs, key=lambda r: (r.tp * r.pp * r.ep, r.recompute != "none", r.tp))
            return pinned(plain, least.layout)
    return _without_fp8(s)


def _without_fp8(s: Settings) -> Settings:
    return _without(s, re.compile("fp8"))


def _in_fp32(s: Settings) -> Settings:
    exact = {} if s.hardware.is_cpu else {"NVIDIA_TF32_OVERRIDE": "0"}
    plain = _without(s, _OF_16_BITS).pinned_to(Layout(gpus=1, dp=1, tp=1, pp=1), _AXES_OF_16_BITS)
    return replace(plain, dtype="fp32", env=s.env | exact)
