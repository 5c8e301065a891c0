"""Narrow a job's settings to one layout, and shorten them to a run of a few steps."""

import re
from dataclasses import replace

from megasweep.sweeps.planning.rehearsal.cpu_settings import SHORT_RUN_LOSS_SCALE
from megasweep.sweeps.spec.layout import Layout
from megasweep.sweeps.spec.schedule import full_tokens, in_steps
from megasweep.sweeps.spec.settings import Settings

# These would end a run early, disturb its steps, or write among the real job's files.
_LEFT_OUT = re.compile(
    r"(\w+_)?save(_\w+)?|exit_\w+|non_persistent_\w+|rampup_batch_size|step_batch_size_schedule"
    r"|wandb_\w+|tensorboard_dir|profile|use_pytorch_profiler|record_memory_history"
)
# A run that resumed the real job would be past its last step already.
_RESUMING = ("load", "ckpt_step", "use_checkpoint_args")


def pinned(settings: Settings, layout: Layout) -> Settings:
    return replace(settings.pinned_to(layout).with_axes(sizes=None), filter=None, layouts="all")


def suits_a_short_run(flag: str, *, finetunes: bool) -> bool:
    return not _LEFT_OUT.fullmatch(flag) and (flag not in _RESUMING or finetunes)


def shortened(settings: Settings, steps: int, repeat: int = 0) -> Settings:
    settings = replace(in_steps(settings), job_tokens=full_tokens(settings))
    train, given = settings.train, settings.megatron.args
    args = {
        flag: value
        for flag, value in given.items()
        if suits_a_short_run(flag, finetunes=bool(given.get("finetune")))
    }
    if train.lr_warmup_iters or args.get("lr_warmup_fraction"):  # keep to the real warm-up
        args["lr_decay_iters"] = args.get("lr_decay_iters") or train.train_iters
    if settings.dtype == "fp16":  # from Megatron's 2^32, every step would overflow and be skipped
        args["initial_loss_scale"] = args.get("min_loss_scale", SHORT_RUN_LOSS_SCALE)
    short = replace(
        train,
        train_iters=steps,
        seed=train.seed + repeat,
        eval_iters=0,
        eval_interval=None,
        log_interval=1,
    )
    megatron, launcher = replace(settings.megatron, args=args), settings.launcher.for_short_runs()
    return replace(settings, train=short, megatron=megatron, launcher=launcher, trackers=())
