"""Megatron-Bridge prints Megatron's step lines, but its config as YAML, once for each rank."""

import re

from megasweep.analysis.logs.log import Log
from megasweep.analysis.logs.rules import Match, block, rule

_CONFIG = "megatron.bridge.training.config.ConfigContainer"
_SETTING = re.compile(r"  (\w{1,60}): (\S{1,200}) *\n")
_MEGATRON_NAMES = {
    "gated_linear_unit": "swiglu",
    "num_moe_experts": "num_experts",
    "sequence_length": "seq_length",
}
_RECIPES = {
    "mxfp8": {"fp8": "e4m3", "fp8_recipe": "mxfp8"},
    "fp8_current": {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    "fp8_subchannel": {"fp8": "hybrid", "fp8_recipe": "blockwise"},
    "fp8_delayed": {"fp8": "hybrid", "fp8_recipe": "delayed"},
    "nvfp4": {"fp4": "e2m1"},
}


@rule(_CONFIG)
def _config(log: Log, match: Match) -> None:
    text = block(match, _CONFIG)
    arguments: dict[str, str] = {}
    for name, value in _SETTING.findall(text):
        spelled = {"true": "True", "false": "False"}.get(value, value)
        if value != "null":
            arguments.setdefault(_MEGATRON_NAMES.get(name, name), spelled)
    # The model's own fields are printed before the mixed-precision recipe is applied to them.
    named = re.search(r"mixed_precision: (\w+)", text)
    recipe = named[1] if named else ""
    for dtype, torch_name in (("bf16", "torch.bfloat16"), ("fp16", "torch.float16")):
        if recipe.startswith(dtype) or f" {dtype}: true" in text:
            arguments["params_dtype"] = torch_name
    arguments |= next((flags for part, flags in _RECIPES.items() if part in recipe), {})
    if " fp8: null" in text and not re.search(r"fp[48]", recipe):
        arguments.setdefault("fp8", "None")
    log.configure("bridge", arguments)
