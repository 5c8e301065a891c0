"""Megatron's flags that have a setting of their own, which the rules and the tables read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.model import Model
from megasweep.sweeps.settings import Train

# Flags that decide a run's labels. Set behind the grid's back, they would make the tables lie.
OWNED_FLAGS = {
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
AXIS_FLAGS = {
    "vpp": "num_virtual_stages_per_pipeline_rank",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "first_stage_layers": "decoder_first_pipeline_num_layers",
    "last_stage_layers": "decoder_last_pipeline_num_layers",
    "recompute": "recompute_granularity",
    "distributed_optimizer": "use_distributed_optimizer",
    "overlap_grad_reduce": "overlap_grad_reduce",
    "overlap_param_gather": "overlap_param_gather",
    "tp_comm_overlap": "tp_comm_overlap",
    "attention_backend": "attention_backend",
}
_MODEL_FLAGS = [f for f in dataclasses.fields(Model) if f.name not in ("name", "source", "gated")]
FLAG_HOMES = {
    **{f.name: f"model.{f.name}" for f in _MODEL_FLAGS},
    **{f.name: f"train.{f.name}" for f in dataclasses.fields(Train)},
    **{f"fp8_{key}": f"fp8.{key}" for key in ("margin", "amax_history_len", "amax_compute_algo")},
    **{flag: f"parallel.{axis}" for axis, flag in AXIS_FLAGS.items()},
}
_SHORTHANDS = {
    "recompute_activations": ("parallel.recompute", "selective"),
    "use_rotary_position_embeddings": ("model.position_embedding_type", "rope"),
}
_SWITCHES = {
    *(f.name for f in _MODEL_FLAGS if f.type is bool),
    *(
        "use_distributed_optimizer",
        "overlap_grad_reduce",
        "overlap_param_gather",
        "tp_comm_overlap",
    ),
}
_ARGS = "megatron.args."


def home_of(flag: str, value: Any) -> tuple[str, Any] | None:
    """The setting that a flag amounts to, and its value. A value of None leaves the setting be."""
    if flag in _SHORTHANDS:
        key, meant = _SHORTHANDS[flag]
        return key, meant if value else None
    if flag not in FLAG_HOMES or (flag, value) == ("attention_backend", "local"):
        return None
    if (flag, value) == ("attention_backend", "auto"):
        return FLAG_HOMES[flag], "default"
    return FLAG_HOMES[flag], None if value is False and flag not in _SWITCHES else value


def file_flags(config: dict[str, Any]) -> None:
    """Move each flag in a composed config's `megatron.args` to its setting, if it has one."""
    given = config["megatron"].get("args")
    if not given or not isinstance(given, dict):
        return
    others: dict[str, Any] = {}
    for spelling, value in given.items():
        flag = str(spelling).lstrip("-").replace("-", "_")
        if flag in OWNED_FLAGS:
            raise UsageError(f"megatron.args.{spelling} is set by {OWNED_FLAGS[flag]}=. Use that.")
        if (home := home_of(flag, value)) is None:
            others[flag] = value
        elif home[1] is not None:
            section, key = home[0].split(".")
            config[section] = {**config[section], key: home[1]}
    if (is_grouped := others.pop("group_query_attention", None)) is not None:
        groups = (config["model"].get("num_query_groups") or 1) if is_grouped else None
        config["model"] = {**config["model"], "num_query_groups": groups}
    config["megatron"] = {**config["megatron"], "args": others}


def with_current_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run's flat settings, as a plan would have them, from those of a log or an older file."""
    current = {}
    for key, value in settings.items():
        home = home_of(key.removeprefix(_ARGS), value) if key.startswith(_ARGS) else None
        if home is None:
            current[key] = value
        elif home[1] not in (None, False, "default"):
            current[home[0]] = home[1]
    if current.pop(f"{_ARGS}group_query_attention", None):
        current.setdefault("model.num_query_groups", 1)
    for axis in ("vpp", "cp", "ep", "etp"):  # these are columns
        current.pop(f"parallel.{axis}", None)
    return current
