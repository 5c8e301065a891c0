"""Label Megatron's TensorBoard and W&B runs, copy its curves to MLflow, and continue them all."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..patching import Function, wrap
from . import choices, mlflow_run, wandb_run
from .record import TrackedRun


def require_libraries(tracking: dict[str, Any]) -> None:
    """Without TensorBoard, Megatron would only warn, and train without any curve."""
    for module in choices.modules(tracking["names"]):
        if importlib.util.find_spec(module) is None:
            package = "mlflow-skinny" if module == "mlflow" else module
            raise ModuleNotFoundError(
                f"tracking needs {module}, which the ranks' Python ({sys.executable}) lacks. "
                f"Install {package} there, or launch without that tracker."
            )


@contextmanager
def tracked(
    tracking: dict[str, Any], run_dir: Path, sweep_dir: Path, trainer: Callable[[], object]
) -> Iterator[None]:
    """Train inside this. `trainer` gives the device and the versions."""
    if int(os.environ.get("RANK", 0)) != int(os.environ.get("WORLD_SIZE", 1)) - 1:
        yield  # Megatron writes from the last rank alone
        return
    from megatron.core import timers
    from megatron.training import global_vars, training
    from torch.utils.tensorboard import SummaryWriter

    run = TrackedRun(tracking, run_dir, sweep_dir)
    if "wandb" in tracking["names"]:
        wandb_run.install(run)
    # Its timers did not find these two if they were hidden as it was imported.
    vars(timers).update(SummaryWriter=SummaryWriter, wandb=sys.modules.get("wandb"))
    copy = mlflow_run.Copy(run) if "mlflow" in tracking["names"] else None

    def set_writer(set_megatrons: Function, args: Any) -> None:
        set_megatrons(args)
        writer = global_vars.get_tensorboard_writer()
        labels = {key: tracking[key] for key in ("name", "group", "config")}
        writer.add_text("megasweep", json.dumps(labels | {"trainer": trainer()}))
        run.note("tensorboard", where=args.tensorboard_dir)
        if copy:
            copy.listen_to(writer)

    def flush_and_save(save: Function, *args: Any, **kwargs: Any) -> Any:
        """A later attempt never repeats the steps before a checkpoint, so they must not be lost."""
        global_vars.get_tensorboard_writer().flush()
        if copy:
            copy.flush()
        return save(*args, **kwargs)

    wrap(global_vars, "_set_tensorboard_writer", set_writer)
    wrap(training, "save_checkpoint", flush_and_save)
    has_failed = True
    try:
        yield
        has_failed = False
    except SystemExit as stop:
        has_failed = bool(stop.code)
        raise
    finally:
        # A rank that fails exits at once, and would lose the very steps that show why.
        if writer := global_vars.get_tensorboard_writer():
            writer.flush()
        if copy:
            copy.finish(has_failed=has_failed)
        if "wandb" in tracking["names"]:
            wandb_run.finish(has_failed=has_failed)
