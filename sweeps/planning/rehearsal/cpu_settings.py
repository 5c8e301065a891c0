"""The settings of the small CPU run that stands in for a real one, and what it leaves out."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megasweep.sweeps.config.environment import CONNECTIONS
from megasweep.sweeps.megatron.command_line import Flags, shares_start, switched_on
from megasweep.sweeps.megatron.stand_ins import TE_VERSION, finds_fused_rope
from megasweep.sweeps.planning.rehearsal.shrinking import SPLITS, small_model
from megasweep.sweeps.spec.axis_flags import SPELLED_AXES, flagged_axes, flags_of, named
from megasweep.sweeps.spec.flag_effects import effects_of
from megasweep.sweeps.spec.layout import BALANCED, DEFAULTS, Layout
from megasweep.sweeps.spec.model import Model
from megasweep.sweeps.spec.releases import table
from megasweep.sweeps.spec.schedule import in_steps
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.spec.versions import WHEEL_RELEASE

_STEPS = 3
_TIMEOUT_MIN = 20
SHORT_RUN_LOSS_SCALE = 128
_SEED = 1234  # for all, so that repeats are rehearsed once
_WITHOUT_TRITON = str.maketrans("MGD", "--+")  # in a hybrid's pattern
# Validation still sees these flags, with their real values.
_REASONS = {
    "gpu": "needs a GPU or its libraries",
    "files": "belongs to the real data, files or services",
    "size": "depends on the real size or length",
    # On a GPU these work beside Megatron's own layers too, with kernels from TE or Apex.
    "te": "needs TE's kernels",
}
# These name the cluster's network and cores, or the backend that the rehearsal does not force.
_CLUSTER_VARIABLES = re.compile(r"GLOO_.*|(OMP|MKL)_NUM_THREADS|NVTE_(FLASH|FUSED|UNFUSED)_ATTN")
_IMAGE_VARIABLES = re.compile(r"(PYTHON|LD_LIBRARY_)?PATH|PYTHONHOME|LD_PRELOAD")
_GPU_VARIABLES = re.compile(r"(NCCL|TORCH_NCCL|CUDA|CUDNN|CUBLAS|PYTORCH_CUDA|UB|UCX|FI)_.*")


def _has_trainer_here(real: Settings) -> bool:
    """Whether this machine has the Megatron that the real runs would use."""
    trainer = real.trainer
    return all(Path(path).exists() for path in (trainer.checkout, trainer.script) if path)


def on_cpu(real: Settings, out: Path) -> Settings:
    """Adapt a point to a short run on this CPU. `shrunk_to` does what depends on the layout."""
    real = in_steps(real)
    train, is_here = real.train, _has_trainer_here(real)
    env = {name: value for name, value in real.env.items() if not _is_for_the_cluster(real, name)}
    return replace(
        real,
        parity=False,
        repeats=1,
        out=str(out),
        image=None,
        filter=None,
        layouts="all",
        job_tokens=None,
        rehearse=False,
        trackers=(),
        hardware=replace(
            real.hardware,
            name="cpu",
            device="cpu",
            # TE's Python takes other paths on other GPUs, so it is told of the real one.
            compute_capability=real.hardware.compute_capability if real.impl == "te" else None,
            memory_gb=None,
            peak_tflops=None,
            gpu_name=None,
            gpu_hour_price=None,
        ),
        launcher=replace(
            real.launcher.for_short_runs(),
            name="local",
            container="none",
            python=None,
            supervisor_python=None,
            devices=None,
            dry_run=False,
            timeout_min=_TIMEOUT_MIN,
            hang_factor=None,
            stop_after_failures=None,  # each small copy stands for other runs
        ),
        data=replace(real.data, path=None),
        model=_model_for_cpu(real),
        train=replace(
            train,
            train_iters=_STEPS,
            seed=_SEED,
            lr_warmup_iters=min(train.lr_warmup_iters, 1),
            eval_iters=min(train.eval_iters, 1),
            eval_interval=None,
            log_interval=1,
            split="98,2,0",
        ),
        megatron=replace(
            real.megatron,
            path=real.megatron.path if is_here else None,
            script=real.megatron.script if is_here else None,
            version=real.megatron.version if is_here and real.trainer.checkout else None,
            args=_kept_flags(real),
        ),
        env=env | {CONNECTIONS: 1},  # Megatron takes the CPU for a GPU that needs it
    )


def _kept_flags(real: Settings) -> Flags:
    given = switched_on(real.megatron.args).items()
    kept = {flag: value for flag, value in given if not why_left_out(real, flag, value)}
    if real.dtype == "fp16":  # from Megatron's 2^32, all the steps would overflow and be skipped
        kept["initial_loss_scale"] = kept.get("min_loss_scale", SHORT_RUN_LOSS_SCALE)
    return kept


def _model_for_cpu(real: Settings) -> Model:
    model = real.model.without(*_model_left_out(real))
    return model.with_pattern(lambda text: text.translate(_WITHOUT_TRITON))


def _model_left_out(real: Settings) -> dict[str, str]:
    """Return the model's settings that a CPU cannot run, each with the reason."""
    flags = real.model.variant_flags.items()
    return {flag: why for flag, value in flags if (why := why_left_out(real, flag, value))}


def why_left_out(real: Settings, flag: str, value: object) -> str | None:
    if flag not in table()[WHEEL_RELEASE] and not _has_trainer_here(real):
        return f"is not in Megatron {WHEEL_RELEASE}, which rehearses"
    effects = effects_of(flag, value)
    if effects.cpu_lacks:
        return f"needs {effects.cpu_lacks}, for which a CPU has no stand-in"
    lacks = effects.rehearsal_lacks
    return None if lacks is None or (lacks == "te" and real.impl == "te") else _REASONS[lacks]


def _is_for_the_cluster(real: Settings, variable: str) -> bool:
    """Whether an environment variable could break a run on this machine."""
    in_image = real.image and _IMAGE_VARIABLES.fullmatch(variable)
    return bool(in_image or _CLUSTER_VARIABLES.fullmatch(variable))


def _axes_not_run(real: Settings, at: Layout) -> dict[str, str]:
    """Return the axes with a flag that a CPU cannot run, each with the reason."""
    reasons = (
        (axis, why_left_out(real, flag, value))
        for axis in reversed(SPELLED_AXES)
        for flag, value in reversed([*flags_of(axis, getattr(at, axis)).items()])
    )
    return {axis: why for axis, why in reasons if why}


def layout_on_cpu(real: Settings, at: Layout) -> Layout:
    """Put back to their defaults the axes that a CPU cannot run, and reopen a balanced layout."""
    axes = {axis: DEFAULTS[axis] for axis in _axes_not_run(real, at)}
    is_given = at.pipeline_layout in real.axis_values("pipeline_layout")
    if at.pipeline_layout and not (is_given or "pipeline_layout" in flagged_axes(real)):
        axes["pipeline_layout"] = BALANCED
    can_shard = real.megatron.args.get("optimizer") != "sgd"
    return at._replace(**axes, distributed_optimizer=at.shards_optimizer and can_shard)


def shrunk_to(cpu: Settings, at: Layout) -> Settings:
    """Give the settings from `on_cpu` a small model, and only the small layout `at`."""
    rounds = cpu.megatron.args.get("microbatch_group_size_per_virtual_pipeline_stage")
    micro_batches = max(at.pp, 2, rounds if isinstance(rounds, int) and at.vpp > 1 else 0)
    is_quantized = cpu.uses_stand_in_kernels and cpu.fp8.recipe is not None
    batch = micro_batches * at.micro_batch_size * (at.dp or 1)
    small = replace(
        cpu,
        parallel=replace(cpu.parallel, sizes=None),
        model=small_model(cpu.model, cpu.megatron.args, at, is_quantized=is_quantized),
        train=replace(cpu.train, global_batch_size=batch),
    )
    return small.pinned_to(at)


def settings_left_out(real: Settings) -> Iterator[str]:
    if real.impl == "te":
        yield f"impl=te: TE {TE_VERSION}'s Python runs, and plain torch stands in for its kernels"
        if not finds_fused_rope(real):
            yield "fused rotary embeddings: this Megatron does not find them in that TE"
    if real.image:
        yield "image: it runs in megasweep's own Python"
    if not _has_trainer_here(real):
        key = "megatron.path" if real.megatron.path else "megatron.script"
        yield f"{key}: it is only in the image, so the built-in trainer runs"
    if real.launcher.name == "slurm":
        yield "launcher=slurm: `megasweep doctor` checks the site"
    if real.trackers:
        yield "trackers: a rehearsal is logged to none"
    if real.data.path:
        yield "data.path: it trains on mock data"
    if shares_start(real):
        yield "parity: no starting checkpoint is made"
    if real.model.hybrid and real.model.hybrid != _model_for_cpu(real).hybrid:
        yield "the hybrid's M, G and D layers: they need Triton kernels, so - and + stand in"
    yield from (f"model.{name}: it {why}" for name, why in _model_left_out(real).items())
    for flag, value in switched_on(real.megatron.args).items():
        if why := why_left_out(real, flag, value):
            yield f"megatron.args.{flag}: it {why}"
    for name in (name for name, text in real.env.items() if text is not None):
        is_usual = name == CONNECTIONS and str(real.env[name]) in ("1", "auto")
        is_for_gpus = _GPU_VARIABLES.fullmatch(name) or (name[:5] == "NVTE_" and real.impl != "te")
        if (is_for_gpus and not is_usual) or _is_for_the_cluster(real, name):
            yield f"env.{name}: it is for the cluster or its GPUs"


def axes_left_out(s: Settings, real: Layout, at: Layout) -> Iterator[str]:
    for axis, why in _axes_not_run(s, real).items():
        if axis not in flagged_axes(s):  # a flag is listed with the settings
            yield f"{named(s, real, axis)}: it {why}"
    if at.pipeline_layout == BALANCED:
        yield f"parallel.layout={real.pipeline_layout}: the small model is balanced anew"
    if real.tp_comm_overlap:
        yield "parallel.tp_comm_overlap: it needs TE's user buffers, which have no stand-in"
    if real.attention_backend != at.attention_backend:
        yield f"parallel.attention_backend={real.attention_backend}: the fused backend stands in"
    for axis in SPLITS:
        if (size := getattr(real, axis)) != getattr(at, axis):
            yield f"parallel.{axis}={size}: it is scaled down to stay within rehearsal_ranks"
    if at.dp == 1 and (real.dp or 1) > 1:
        yield "parallel.dp: it is 1, to stay within rehearsal_ranks"
