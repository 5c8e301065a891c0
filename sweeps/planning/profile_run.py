"""Plan the short run that profiles a run of a sweep, from the command line that the sweep kept."""

import os
import re
from collections.abc import Sequence
from typing import Literal

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.megatron.profiler_flags import TOOL_SETTING, stage_stride
from megasweep.sweeps.planning.rehearsal.cpu_settings import SHORT_RUN_LOSS_SCALE
from megasweep.sweeps.planning.result import Plan
from megasweep.sweeps.planning.short_runs import suits_a_short_run
from megasweep.sweeps.spec.launch_values import RUN_DIR, SWEEP_DIR, with_values
from megasweep.sweeps.spec.records import Run, digest
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.folder import SweepFolder

Tool = Literal["torch", "nsys"]
_Words = dict[str, list[str]]  # each flag's values, by its name with underscores

_FIRST_STEP = 5  # by then kernels have been chosen and compiled, and memory has been allocated
_MEASURES_CASTS = "MEGASWEEP_FP8_INTERVAL"  # which is work that the run's timed steps do not do
_OF_THE_SWEEPS_PROFILER = re.compile(r"profile_(ranks|step_\w+)|memory_snapshot_path")


def plan_profile(
    folder: SweepFolder,
    run: Run,
    launcher: Launcher,
    *,
    tool: Tool,
    steps: int,
    ranks: Sequence[int] | None,
) -> Plan:
    """`ranks` are by default the first of the first pipeline stage, and of the last."""
    run.require_megatron("profile")
    if tool == "nsys" and run.device == "cpu":
        raise UsageError(f"nsys traces a GPU, and {run.name} runs on a CPU. Use --tool torch.")
    ranks = sorted(set(ranks or (0, (run.pp - 1) * stage_stride(run))))
    if not 0 <= ranks[0] <= ranks[-1] < run.gpus:
        raise UsageError(f"{run.name} has ranks 0 to {run.gpus - 1}. Choose --ranks from those.")
    if run.image and launcher.container == "none":
        raise UsageError(f"{run.name} runs in an image. Add launcher.container=apptainer or pyxis.")
    last = _FIRST_STEP + steps
    flags = _shortened(run, last) | {
        "profile": [],
        **({"use_pytorch_profiler": []} if tool == "torch" else {}),
        "profile_step_start": [str(_FIRST_STEP)],
        "profile_step_end": [str(last)],
        "profile_ranks": list(map(str, ranks)),
    }
    spelled = {_name_of(word): word for word in run.argv if word.startswith("--")}
    argv = [
        word
        for name, values in flags.items()
        for word in (spelled.get(name, f"--{name.replace('_', '-')}"), *values)
    ]
    short = run.updated(
        id=digest(run.id, tool, steps, ranks),
        argv=argv,
        env={name: value for name, value in run.env.items() if name != _MEASURES_CASTS},
        start=None,
        tracking=None,
        settings=run.settings | {"train.train_iters": last, TOOL_SETTING: tool},
        warnings=[],
        pred_gpu_hours=run.pred_step_time_s and run.pred_step_time_s * last * run.gpus / 3600,
    )
    return Plan(
        out=folder.profile_of(run).root,
        runs=[with_values(short, {SWEEP_DIR: str(folder.root)})],
        starts=[],
        rejected=[],
        launcher=launcher.for_short_runs(),
        hardware=[],
        filtered=0,
        nearest=[],
        prediction_notes=[],
        skip_oversized=False,
        points={},
        secrets={name: os.environ[name] for name in run.secret_env if name in os.environ},
        validate=False,  # its flags were put to Megatron when the sweep was launched
    )


def _name_of(flag: str) -> str:
    return flag[2:].replace("-", "_")


def _shortened(run: Run, steps: int) -> _Words:
    """Do to a command line what `short_runs.shortened` does to settings."""
    given: _Words = {}
    for word in run.argv:
        if word.startswith("--"):
            values = given[_name_of(word)] = []
        else:
            values.append(word)
    flags = {
        name: values
        for name, values in given.items()
        if suits_a_short_run(name, finetunes="finetune" in given)
        and not _OF_THE_SWEEPS_PROFILER.fullmatch(name)
    }
    if run.start:  # which may have been deleted, and random weights take as long
        flags.pop("pretrained_checkpoint", None)
    if run.id in "".join(flags.get("data_cache_path", ())):
        flags["data_cache_path"] = [f"{RUN_DIR}/data-cache"]
    if run.dtype == "fp16":
        flags["initial_loss_scale"] = given.get("min_loss_scale", [str(SHORT_RUN_LOSS_SCALE)])
    batch = run.settings["train.global_batch_size"]
    unit, length = ("samples", steps * batch) if "train_samples" in given else ("iters", steps)
    flags.setdefault(f"lr_decay_{unit}", given[f"train_{unit}"])  # keep to the real schedule
    changes = {
        f"train_{unit}": length,
        "global_batch_size": batch,
        "eval_iters": 0,
        "eval_interval": steps + 1,
        "log_interval": 1,
    }
    return flags | {name: [str(value)] for name, value in changes.items()}
