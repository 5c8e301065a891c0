"""What Megatron needs on any device to run from a plain pip install.

Each fix first checks that its cause is present, so none applies in a complete NGC container.
"""

import copy
import importlib.util
import os
import sys
import types
import typing
from typing import Any

# Megatron uses these kernels of Apex and TE by default, and fails when they are not built.
_KERNEL_SWITCHES = {
    "fused_weight_gradient_mlp_cuda": "--no-gradient-accumulation-fusion",
    "scaled_masked_softmax_cuda": "--no-masked-softmax-fusion",
    "apex": "--no-persist-layer-norm",
    "transformer_engine": "--no-rope-fusion",
}


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def import_megatron() -> None:
    """Import Megatron with the fixes that this environment calls for."""
    import torch  # noqa: F401  (first, so that it sees the real `typing`)

    if not hasattr(typing, "override"):  # Python 3.11
        typing.override = lambda method: method  # type: ignore[attr-defined]
    if not _installed("triton"):
        _leave_out_paged_stash()
    import megatron.training  # noqa: F401

    from . import dataset_helpers

    dataset_helpers.provide()
    _allow_sequence_parallel_torch_norms()


def without_missing_kernels(arguments: list[str]) -> list[str]:
    """Add the flags that switch off fused kernels which are not installed, and log that."""
    switches = [
        flag
        for module, flag in _KERNEL_SWITCHES.items()
        if flag not in arguments and not _installed(module)
    ]
    if switches and os.environ.get("RANK", "0") == "0":
        print(f"megasweep: fused kernels are not installed, so adding {' '.join(switches)}")
    return [*arguments, *switches]


def _leave_out_paged_stash() -> None:
    """This one optional MoE feature imports triton unguarded."""
    module = types.ModuleType("megatron.core.transformer.moe.ops.paged_stash")
    vars(module).update(
        GLOBAL_BLOCK_SIZE=None, paged_stash_copy_kernel=None, paged_stash_pop_kernel=None
    )
    sys.modules[module.__name__] = module


def _allow_sequence_parallel_torch_norms() -> None:
    """Without Apex, Megatron falls back on torch's norms and then refuses sequence parallelism.

    All that they lack is the tag which makes Megatron sum their gradients over tp.
    """
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    build = WrappedTorchNorm.__new__

    def build_tagged(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        if not config.sequence_parallel:
            return build(cls, config, *args, **kwargs)
        accepted = copy.copy(config)
        accepted.sequence_parallel = False
        norm = build(cls, accepted, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
        return norm

    WrappedTorchNorm.__new__ = staticmethod(build_tagged)


def allow_expert_biases(arguments: list[str]) -> None:
    """An expert adds its bias in place, which autograd forbids after a sum over a single rank."""
    if "--num-experts" not in arguments or "--disable-bias-linear" in arguments:
        return
    from megatron.core.tensor_parallel import layers

    reduce = layers.reduce_from_tensor_model_parallel_region

    def reduce_among_several(tensor: Any, **kwargs: Any) -> Any:
        group = kwargs.get("group")
        return tensor if group is not None and group.size() == 1 else reduce(tensor, **kwargs)

    layers.reduce_from_tensor_model_parallel_region = reduce_among_several
