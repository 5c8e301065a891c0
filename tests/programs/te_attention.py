"""Ask Transformer Engine's own `get_attention_backend` about a list of cases, without a GPU.

Its file runs unchanged. What it imports from TE's compiled parts is a mock, every version of
flash-attn counts as installed, and cuDNN runs any shape: the answers are the most that could run.
"""

import importlib.util
import json
import logging
import os
import re
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

from packaging.version import Version

FILE = "transformer_engine/pytorch/attention/dot_product_attention/utils.py"
RECIPES = {
    "delayed": "delayed",
    "tensorwise": "float8_current_scaling",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
    "blockwise": "float8_block_scaling",
}


def load(path):
    imported = re.findall(
        r"^\s*(?:from|import) ((?:torch|transformer_engine)[\w.]*)", path.read_text(), re.M
    )
    sys.modules.update({name: MagicMock(name=name) for name in imported})
    sys.modules["torch"].compiler.is_compiling = lambda: False
    spec = importlib.util.spec_from_file_location("te_utils", path)
    module = sys.modules["te_utils"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def flash_4_head_sizes(size, _value_size, _architecture, _alignment):
    assert size % 8 == 0
    assert size <= 256


te = load(Path(os.environ["TE_SOURCE"], FILE))
logging.disable()
flash = te.FlashAttentionUtils
flash.version = Version("2.8.3")
flash.set_flash_attention_version()
flash.v3_is_installed = flash.v4_is_installed = True
flash.v4_validate_head_dims = flash_4_head_sizes
te.te.__version__ = "2"
te.get_cudnn_version = lambda: (9, 25, 0)
te.is_in_onnx_export_mode = lambda: False
te.get_fused_attn_spec = MagicMock()
sys.modules[
    f"{FILE.removesuffix('/utils.py').replace('/', '.')}.context_parallel"
].cp_per_step_configs = lambda *_, **__: [None]


def available(capability, dtype, recipe, **parameters):
    te.get_device_compute_capability = lambda: divmod(round(capability * 10), 10)
    kernel = te.FusedAttnBackend.FP8 if recipe else te.FusedAttnBackend.F16_arbitrary_seqlen
    if recipe and capability < 9:  # the first condition in the C++
        kernel = te.FusedAttnBackend.No_Backend
    te._get_fused_attn_backend = lambda **_: (kernel.value, "")
    kinds = {method: (lambda name=name: name == recipe) for name, method in RECIPES.items()}
    scaling = types.SimpleNamespace(fp8_dpa=bool(recipe), fp8_mha=False, **kinds)
    case = te.AttentionParams(
        qkv_dtype=getattr(te.torch, {"fp32": "float32", "bf16": "bfloat16"}[dtype]),
        qkv_layout="sbhd_sbhd_sbhd",
        attn_mask_type="causal",
        core_attention_bias_requires_grad=False,
        fp8=bool(recipe),
        fp8_meta={"recipe": scaling},
        **parameters,
    )
    return [bool(can_run) for can_run in te.get_attention_backend(case)[-1]]


print(json.dumps([available(**case) for case in json.load(sys.stdin)]))
