"""Turn a valid point into a run, with an id that stands for whatever decides its result."""

from typing import Any

from megasweep.sweeps.datasets import read_blend
from megasweep.sweeps.environment import Environment
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.megatron_args import Flags, run_flags, start_flags, to_argv
from megasweep.sweeps.records import Job, Run, digest
from megasweep.sweeps.settings import Layout, Settings
from megasweep.sweeps.trainer import Trainer, find_trainer


def _trainer(settings: Settings) -> Trainer:
    return find_trainer(settings.megatron.path, settings.image)


def _identity(settings: Settings, layout: Layout, flags: Flags) -> list[object]:
    trainer = _trainer(settings)
    spelled = {name: to_argv({name: value}) for name, value in flags.items()}
    return [spelled, layout.gpus, settings.hardware.name, trainer.fingerprint]


def start_job(settings: Settings, environment: Environment) -> Job:
    """The job that makes the starting checkpoint for this model and seed."""
    if settings.megatron.args.get("pretrained_checkpoint"):
        raise UsageError("parity=true makes its own pretrained_checkpoint. Set parity=false.")
    layout, flags = start_flags(settings)
    return Job(
        id=digest(*_identity(settings, layout, flags)),
        name=f"starting checkpoint of {settings.model.name}, seed {settings.train.seed}",
        gpus=layout.gpus,
        device=settings.hardware.device,
        argv=to_argv(flags),
        env=environment.public,
        secret_env=sorted(environment.secret),
        checkout=_trainer(settings).checkout,
        image=_trainer(settings).image,
    )


def make_run(
    settings: Settings, layout: Layout, environment: Environment, start: Job | None
) -> Run:
    """The run, still without its name and its paths in the sweep folder."""
    assert layout.dp is not None
    flags = run_flags(settings, layout)
    emulated = settings.fp8.in_effect if settings.emulates_fp8 else None
    data = settings.data.path and read_blend(settings.data.path).fingerprint
    start_id = start.id if start else None
    return Run(
        id=digest(
            *_identity(settings, layout, flags), environment.public, emulated, data, start_id
        ),
        name="",
        gpus=layout.gpus,
        device=settings.hardware.device,
        argv=to_argv(flags),
        env=environment.public,
        secret_env=sorted(environment.secret),
        checkout=_trainer(settings).checkout,
        image=_trainer(settings).image,
        model=settings.model.name,
        hardware=settings.hardware.name,
        dp=layout.dp,
        tp=layout.tp,
        pp=layout.pp,
        sp=layout.sp,
        dtype=settings.dtype,
        fp8=settings.fp8.label,
        impl=settings.impl,
        emulated_recipe=emulated,
        start=start_id,
        settings=_flat_settings(settings, environment),
        peak_tflops=settings.hardware.peak_tflops,
    )


def _flat_settings(settings: Settings, environment: Environment) -> dict[str, Any]:
    blend = read_blend(settings.data.path) if settings.data.path else None
    trainer = _trainer(settings)
    sections = {
        "model": {key: value for key, value in vars(settings.model).items() if key != "name"},
        "train": vars(settings.train),
        "fp8": settings.fp8.in_effect,
        "data": {"path": list(blend.argv), "digest": blend.fingerprint[:8]} if blend else {},
        "megatron": {
            "path": trainer.checkout,
            "digest": trainer.checkout and trainer.fingerprint[:8],
        },
        "megatron.args": settings.megatron.args,
        "env": environment.public,
    }
    flat = {
        f"{section}.{key}": value
        for section, values in sections.items()
        for key, value in values.items()
        if value is not None
    }
    return (
        flat
        | {"parity": settings.shares_start}
        | ({"image": trainer.image} if trainer.image else {})
    )
