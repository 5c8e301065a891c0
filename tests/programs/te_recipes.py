"""Build TE's own recipe from Megatron's parsed arguments, as megatron.core.fp8_utils does."""

import json
import sys

from transformer_engine.common import recipe

FORMATS = {"hybrid": recipe.Format.HYBRID, "e4m3": recipe.Format.E4M3, "e2m1": recipe.Format.E2M1}
CLASSES = {
    "tensorwise": recipe.Float8CurrentScaling,
    "blockwise": recipe.Float8BlockScaling,
    "mxfp8": recipe.MXFP8BlockScaling,
}


def build(args):
    if args["fp4"]:
        return {"nvfp4": recipe.NVFP4BlockScaling}[args["fp4_recipe"]](
            fp4_format=FORMATS[args["fp4"]]
        )
    if args["fp8_recipe"] != "delayed":
        return CLASSES[args["fp8_recipe"]](fp8_format=FORMATS[args["fp8"]])
    return recipe.DelayedScaling(
        fp8_format=FORMATS[args["fp8"]],
        margin=args["fp8_margin"],
        amax_history_len=args["fp8_amax_history_len"],
        amax_compute_algo=args["fp8_amax_compute_algo"],
    )


def describe(built):
    number_format = getattr(built, "fp4_format", None) or built.fp8_format
    keys = ("margin", "amax_history_len", "amax_compute_algo") if built.delayed() else ()
    return {
        "class": type(built).__name__,
        "largest": [number_format.value.max_fwd, number_format.value.max_bwd],
        "is_default_format": number_format
        == (getattr(type(built)(), "fp4_format", None) or type(built)().fp8_format),
        **{key: getattr(built, key) for key in keys},
    }


print(json.dumps([describe(build(args)) for args in json.load(sys.stdin)]))
