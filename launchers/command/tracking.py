"""What a launch tells the ranks about their trackers, and what it first checks and announces."""

import importlib.util
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from megasweep.ranks.trackers import choices
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.layout import DEFAULTS, MESH_AXES, config_key
from megasweep.sweeps.spec.records import Job, Run


def tracking_options(job: Job, run_dir: str, sweep_dir: str) -> list[str]:
    """Return the ranks' options. The folders stand apart, so that a script can put in its own."""
    if not job.tracking:
        return []
    labels = {"name": job.name, "id": job.id, "config": _config(job)}
    return ["--tracking", json.dumps(job.tracking | labels), "--tracking-dirs", run_dir, sweep_dir]


def _config(job: Job) -> dict[str, object]:
    """Return the run's settings and its whole layout, by config key."""
    if not isinstance(job, Run):
        return {}
    axes = {
        config_key(axis): value
        for axis, value in job.layout._asdict().items()
        if axis in MESH_AXES or value != DEFAULTS.get(axis)
    }
    groups = {f"{group}.name": getattr(job, group) for group in ("model", "hardware", "fp8")}
    labels = groups | {"dtype": job.dtype, "impl": job.impl}
    if job.emulated_recipe or job.uses_stand_in_kernels:
        labels["fp8_emulated" if job.emulated_recipe else "stand_in_kernels"] = True
    return {"run_id": job.id, **labels, **job.settings, **axes}


def require_libraries(jobs: Iterable[Job]) -> None:
    """Call this with the jobs whose ranks import what this Python does."""
    names = {name for job in jobs if job.tracking for name in job.tracking["names"]}
    if missing := [m for m in choices.modules(names) if importlib.util.find_spec(m) is None]:
        raise UsageError(
            f"Tracking needs {' and '.join(missing)}, which this Python lacks. In megasweep's "
            f'source folder, run `pip install ".[{",".join(sorted(names))}]"`.'
        )


def destinations(job: Job, out: Path) -> Iterator[str]:
    """Say where the job's curves go, and so whether anything leaves the machine."""
    assert job.tracking
    names, variables = job.tracking["names"], os.environ | job.env
    if "tensorboard" in names:
        yield f"TensorBoard has a folder for each run, such as {job.flag('--tensorboard-dir')}"
    if "wandb" in names:
        mode = choices.wandb_mode(job.tracking, variables) or "online"
        hint = "; tracking.wandb_mode=online sends the curves" * (mode == "offline")
        yield f"W&B is {mode}, with the project {job.flag('--wandb-project')}{hint}."
    if "mlflow" in names:
        uri = choices.mlflow_uri(job.tracking, variables, out)
        yield f"MLflow logs to {choices.without_login(uri)}"
