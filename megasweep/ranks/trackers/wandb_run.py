"""Megatron starts the W&B run and logs to it. This gives it an id, a group and the settings."""

import os
import secrets
from typing import Any

from ..patching import Function, wrap
from . import choices
from .record import TrackedRun


def install(run: TrackedRun) -> None:
    os.environ.pop("WANDB_SERVICE", None)  # of a run in the notebook that launched the sweep
    # W&B would keep these in the home folder, which a container may lack.
    os.environ.setdefault("WANDB_DATA_DIR", str(run.run_dir / "wandb" / "data"))
    os.environ.setdefault("WANDB_CACHE_DIR", str(run.run_dir / "wandb" / "cache"))
    # In seconds. By default, a job that is killed loses its last 15.
    os.environ.setdefault("WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL", "1")
    # W&B would copy the output before the supervisor has hidden the secrets in it.
    os.environ.setdefault("WANDB_CONSOLE", "off")
    import wandb

    def init(megatrons: Function, **given: Any) -> Any:
        tracking = run.tracking
        # Not the run's id alone: W&B would drop the steps of the same run in another sweep.
        fresh = f"{tracking['id']}-{secrets.token_hex(3)}"
        wandb_id = str(tracking["wandb_id"] or run.earlier_id("wandb") or fresh)
        # Megatron sets this key later, which W&B refuses if a resumed run has another value.
        job = {"slurm_job_name": os.environ.get("SLURM_JOB_NAME", "N/A")}
        ours = {
            "id": wandb_id,
            "resume": "allow",
            "group": tracking["group"],
            "mode": choices.wandb_mode(tracking, os.environ),
            "config": {**given.get("config", {}), **job, **tracking["config"]},
        }
        started = megatrons(**{"entity": tracking["wandb_entity"]} | given | ours)
        where = os.path.join(given.get("dir", ""), "wandb")  # noqa: PTH118
        run.note("wandb", id=wandb_id, where=where if started.offline else started.url or where)
        return started

    wrap(wandb, "init", init)


def finish(*, has_failed: bool) -> None:
    """Megatron has finished the run itself, unless it failed."""
    import wandb

    wandb.finish(exit_code=int(has_failed))
