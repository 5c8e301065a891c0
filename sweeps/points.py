"""From a composed point to `Settings`: the one place where config becomes dataclasses."""

from typing import Any

from megasweep.sweeps.compose import Point
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.hardware import detect_hardware
from megasweep.sweeps.settings import Settings
from megasweep.sweeps.trees import Tree
from megasweep.sweeps.validation import SECTIONS, TOP_LEVEL, validate

# Flags that decide a run's labels. Set behind the grid's back, they would make the tables lie.
_OWNED_FLAGS = {
    "tensor_model_parallel_size": "parallel.tp",
    "pipeline_model_parallel_size": "parallel.pp",
    "sequence_parallel": "parallel.sp",
    "bf16": "dtype",
    "fp16": "dtype",
    "transformer_impl": "impl",
    "fp8_format": "fp8",
    "fp8_recipe": "fp8",
    "fp4_format": "fp8",
    "fp4_recipe": "fp8",
    "data_path": "data.path",
    "mock_data": "data.path",
}
# Flags that have a setting of their own, which the rules read.
_FLAG_HOMES = {
    **{key: ("model", key) for key in SECTIONS["model"] if key != "name"},
    **{key: ("train", key) for key in SECTIONS["train"]},
    **{f"fp8_{key}": ("fp8", key) for key in ("margin", "amax_history_len", "amax_compute_algo")},
}


def settings_of(point: Point) -> Settings:
    # A key of the user's own is fine where an interpolation reads it; otherwise it is a typo.
    config = {
        k: v for k, v in point.config.items() if k in TOP_LEVEL or k not in point.interpolated
    }
    for section in SECTIONS:
        if not isinstance(config.get(section), dict):
            raise UsageError(
                f"{section} is a group of settings, not the value {config.get(section)!r}. In a "
                f"file, choose an option with `- override /{section}: NAME` under `defaults:`."
            )
    for section in ("model", "fp8", "hardware"):
        if config[section].get("name") is None:
            config[section] = {**config[section], "name": point.choices.get(section) or section}
    _fill_automatic_values(config)
    _file_flags_under_their_settings(config)
    return validate(config)


def _fill_automatic_values(config: Tree) -> None:
    hardware = config["hardware"]
    if hardware.get("device") == "auto":
        given = {key: value for key, value in hardware.items() if value not in (None, "auto")}
        config["hardware"] = hardware = {**hardware, **detect_hardware(), **given}
    on_cpu = hardware.get("device") == "cpu"
    if config.get("dtype") == "auto":
        config["dtype"] = "fp32" if on_cpu else "bf16"
    if config.get("impl") == "auto":
        config["impl"] = "local" if on_cpu else "te"


def _file_flags_under_their_settings(config: Tree) -> None:
    given = config["megatron"].get("args")
    if not given or not isinstance(given, dict):
        return
    others: dict[str, Any] = {}
    for spelling, value in given.items():
        flag = str(spelling).lstrip("-").replace("-", "_")
        if flag in _OWNED_FLAGS:
            raise UsageError(f"megatron.args.{spelling} is set by {_OWNED_FLAGS[flag]}=. Use that.")
        if flag == "context_parallel_size" and value not in (None, False, 1):
            raise UsageError(f"megatron.args.{spelling} takes ranks from dp, which the grid owns.")
        if flag not in _FLAG_HOMES:
            others[flag] = value
        elif value is not None:
            section, key = _FLAG_HOMES[flag]
            config[section] = {**config[section], key: value}
    config["megatron"] = {**config["megatron"], "args": others}
