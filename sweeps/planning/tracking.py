"""Give each run its own place in TensorBoard, W&B and MLflow. None of this enters a run's id."""

import os
import re
from typing import Any

from megasweep.sweeps.files import user_path
from megasweep.sweeps.megatron.command_line import Flags, to_argv
from megasweep.sweeps.spec.launch_values import (
    RUN_DIR,
    RUN_NAME,
    SWEEP_DIR,
    SWEEP_NAME,
    differs_by_run,
)
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.spec.settings import Settings

_PROJECT = "megasweep"
# Megatron's own flags turn a tracker on too.
_SWITCHES = {"tensorboard": "tensorboard_dir", "wandb": "wandb_project"}
_STEP_TIME = "log_timers_to_tensorboard"


def tracker_names(s: Settings) -> list[str]:
    by_flag = (name for name, flag in _SWITCHES.items() if s.megatron.args.get(flag))
    return sorted({*s.trackers, *by_flag})


def with_trackers(run: Run, s: Settings) -> Run:
    """Add Megatron's flags for its writers, and what the last rank needs to label the run."""
    if not (names := tracker_names(s)):
        return run
    argv, args = list(run.argv), s.megatron.args
    # Megatron logs to W&B only where it has a TensorBoard writer, and MLflow listens to that one.
    flags: Flags = {"tensorboard_dir": f"{SWEEP_DIR}/tensorboard/{RUN_NAME}"}
    if (shared := run.flag("--tensorboard-dir")) and not differs_by_run(shared):
        own = f"{shared.rstrip('/')}/{SWEEP_NAME}/{RUN_NAME}"
        argv[argv.index("--tensorboard-dir") + 1] = own
    if s.trackers and _STEP_TIME not in args:
        flags[_STEP_TIME] = True
    if "wandb" in names:
        project = s.tracking.project or _variable(s, "WANDB_PROJECT") or _PROJECT
        flags |= {"wandb_project": project, "wandb_exp_name": RUN_NAME, "wandb_save_dir": RUN_DIR}
    argv += to_argv({flag: value for flag, value in flags.items() if not args.get(flag)})
    return run.updated(argv=argv, tracking=_tracking(s, names))


def _tracking(s: Settings, names: list[str]) -> dict[str, Any]:
    given = s.tracking
    # Flags that name the project and the run come from a script that has always gone online.
    is_own_wandb = "wandb" not in s.trackers and s.megatron.args.get("wandb_exp_name")
    return {
        "names": names,
        "group": given.group or _variable(s, "WANDB_RUN_GROUP") or SWEEP_NAME,
        "wandb_entity": given.entity,
        "wandb_id": s.env.get("WANDB_RUN_ID"),  # an inherited one would make all runs one
        "wandb_mode": given.wandb_mode,
        "wandb_default_mode": None if is_own_wandb else "offline",
        "mlflow_experiment": given.project or _variable(s, "MLFLOW_EXPERIMENT_NAME") or SWEEP_NAME,
        "mlflow_uri": given.mlflow_uri and _from_anywhere(given.mlflow_uri),
    }


def _variable(s: Settings, name: str) -> str:
    return str(s.env.get(name) or os.environ.get(name, ""))


def _from_anywhere(uri: str) -> str:
    """Make a local store's path absolute, since a job may start in another folder."""
    if local := re.fullmatch(r"(sqlite:///|file:)([^/].*)", uri):
        return f"{local[1]}{user_path(local[2])}"
    is_folder = ":" not in uri and uri != "databricks"
    return user_path(uri).as_uri() if is_folder else uri


def tracking_warnings(s: Settings) -> list[str]:
    """Name the settings under `tracking` that no tracker of this sweep reads."""
    names = set(tracker_names(s))
    readers = {"entity": {"wandb"}, "wandb_mode": {"wandb"}, "mlflow_uri": {"mlflow"}}
    warnings = [
        f"tracking.{key} does nothing without trackers=[{'] or ['.join(sorted(needed))}]"
        for key, value in vars(s.tracking).items()
        if value and names.isdisjoint(needed := readers.get(key, {"wandb", "mlflow"}))
    ]
    return warnings + [
        f"megatron.args.wandb_{key} replaces tracking.{key} in W&B"
        for key in ("project", "entity")
        if getattr(s.tracking, key) and s.megatron.args.get(f"wandb_{key}")
    ]
