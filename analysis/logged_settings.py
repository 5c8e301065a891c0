"""A run's layout, precision and settings, from the arguments that Megatron printed."""

from typing import Any

from megasweep.analysis.logs.launch import Launch
from megasweep.sweeps.naming import recipe_name

_SIZES = {
    "gpus": "world_size",
    "dp": "data_parallel_size",
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
}
_SETTINGS = {
    "model": ("num_layers", "hidden_size", "num_attention_heads", "ffn_hidden_size", "seq_length"),
    "train": ("global_batch_size", "micro_batch_size", "train_iters", "seed", "lr"),
}
_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
_IMPLS = {"transformer_engine": "te", "local": "local"}


def logged_settings(launch: Launch) -> dict[str, Any]:
    """What the log does not say stays None."""
    arguments = launch.arguments
    emulated = launch.trainer.get("emulated_recipe")
    impl = _IMPLS.get(arguments.get("transformer_impl", ""))
    settings = {
        f"{section}.{key}": _value(arguments[key])
        for section, keys in _SETTINGS.items()
        for key in keys
        if key in arguments
    }
    if (data := arguments.get("data_path", "None")) != "None":
        settings["data.path"] = data
    return {
        **{column: _size(arguments.get(key, "")) for column, key in _SIZES.items()},
        "sp": {"True": True, "False": False}.get(arguments.get("sequence_parallel", "")),
        "dtype": _DTYPES.get(arguments.get("params_dtype", "")),
        "impl": impl,
        "fp8": recipe_name(emulated["format"], emulated["recipe"])
        if emulated
        else _fp8(arguments, impl),
        "fp8_emulated": bool(emulated),
        "device": launch.trainer.get("device"),
        "versions": launch.versions,
        "settings": settings,
    }


def _size(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _value(text: str) -> int | str | None:
    return None if text == "None" else int(text) if text.isdecimal() else text


def _fp8(arguments: dict[str, str], impl: str | None) -> str | None:
    if impl == "local":
        return "none"  # Megatron ignores the FP8 flags there
    if arguments.get("fp4", "None") != "None":
        return "nvfp4"
    if "fp8" not in arguments:
        return None
    if arguments["fp8"] == "None":
        return "none"
    return recipe_name(arguments["fp8"], arguments.get("fp8_recipe", "delayed"))
