"""Where a run's curves go: the setting decides, then the library's variable, then a local default.

The launching command asks too, so this imports no library.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

RECORD = "trackers.json"  # in the run's folder: each tracker's id for the run, and where it is
LOCAL_STORE = "mlruns"


def modules(names: Collection[str]) -> list[str]:
    """Return what has to be installed. Megatron logs to the others only beside TensorBoard."""
    return sorted({"tensorboard", *names}) if names else []


def wandb_mode(tracking: Mapping[str, Any], variables: Mapping[str, str]) -> str | None:
    """None leaves it to W&B, which goes online."""
    chosen = tracking["wandb_mode"] or variables.get("WANDB_MODE")
    return chosen or tracking["wandb_default_mode"]


def mlflow_uri(tracking: Mapping[str, Any], variables: Mapping[str, str], sweep_dir: Path) -> str:
    chosen = tracking["mlflow_uri"] or variables.get("MLFLOW_TRACKING_URI")
    return chosen or (sweep_dir / LOCAL_STORE).as_uri()


def without_login(uri: str) -> str:
    """Leave out the parts of an address that may hold a password."""
    return re.sub(r"(?<=://)[^/].*@|\?.*", "", uri)
