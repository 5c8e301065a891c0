"""Import Megatron from a plain pip install, or in a container that was not built for it."""

import importlib.util
import os
import sys
import types
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import log

_GPU_LIBRARIES = ("transformer_engine", "apex", "amp_C", "flash_attn", "flashinfer", "triton")
# Megatron uses these kernels of Apex and TE by default, and fails when they are not built.
_KERNEL_SWITCHES = {
    "fused_weight_gradient_mlp_cuda": "--no-gradient-accumulation-fusion",
    "scaled_masked_softmax_cuda": "--no-masked-softmax-fusion",
    "apex": "--no-persist-layer-norm",
    "transformer_engine": "--no-rope-fusion",
}
_RESILIENCY, _OLDEST_RESILIENCY = "nvidia_resiliency_ext", "0.6.0"


def import_megatron(device: str, te_python: Path | None = None) -> None:
    """On a CPU, Megatron finds the TE in the folder `te_python`, or else no TE at all."""
    if device == "cpu":
        hide_gpu_libraries()
    import torch  # noqa: F401  (first, so that it sees the real `typing`)

    if te_python:
        from . import te_cpu

        te_cpu.import_te(te_python)
    if not hasattr(typing, "override"):  # Python 3.11
        typing.override = lambda method: method  # type: ignore[attr-defined]
    if not _installed("triton"):
        _leave_out_paged_stash()
    _hide_old_resiliency_package()
    import megatron.training  # noqa: F401

    from . import fixes

    fixes.install()
    if device == "cpu":
        from . import cpu_device

        cpu_device.install()
    if te_python:
        te_cpu.extend_device()


@contextmanager
def trackers_hidden(hide: bool) -> Iterator[None]:
    """Megatron's timers import both libraries in every rank, though only the last may use them."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    hidden = [name for name in ("tensorboard", "wandb") if hide and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    yield
    for name in hidden:
        del sys.modules[name]


def hide_gpu_libraries() -> None:
    """Call this before importing torch. Megatron uses these wherever it can import them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's fused functions are torch.compile
    for name in _GPU_LIBRARIES:
        sys.modules[name] = None  # type: ignore[assignment]


def without_missing_kernels(arguments: list[str]) -> list[str]:
    """Add the flags that switch off fused kernels which are not installed, and log that."""
    switches = [
        flag
        for module, flag in _KERNEL_SWITCHES.items()
        if flag not in arguments and not _installed(module)
    ]
    if switches and log.is_rank_0():
        log.say(f"fused kernels are not installed, so adding {' '.join(switches)}")
    return [*arguments, *switches]


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _hide_old_resiliency_package() -> None:
    """Megatron does without this package, but cannot be imported beside an old one, as in NGC."""
    from packaging.version import Version

    megatron = importlib.util.find_spec("megatron")
    folders = (megatron and megatron.submodule_search_locations) or []
    checks = (Path(folder, "core/dist_checkpointing/strategies/nvrx.py") for folder in folders)
    # An older checkout has no such check, and may rely on the older package.
    is_checked = any(check.exists() and "MIN_VERSION" in check.read_text() for check in checks)
    if not (is_checked and _installed(_RESILIENCY)):
        return
    version = getattr(importlib.import_module(_RESILIENCY), "__version__", None)
    if version is None or Version(version) < Version(_OLDEST_RESILIENCY):
        for name in [name for name in sys.modules if name.partition(".")[0] == _RESILIENCY]:
            del sys.modules[name]
        sys.modules[_RESILIENCY] = None  # type: ignore[assignment]
        if log.is_rank_0():
            log.say(
                f"hiding nvidia-resiliency-ext {version or 'of unknown version'} from Megatron, "
                f"which needs {_OLDEST_RESILIENCY} or later"
            )


def _leave_out_paged_stash() -> None:
    """This optional MoE feature imports triton without checking that it is installed."""
    module = types.ModuleType("megatron.core.transformer.moe.ops.paged_stash")
    vars(module).update(
        GLOBAL_BLOCK_SIZE=None, paged_stash_copy_kernel=None, paged_stash_pop_kernel=None
    )
    sys.modules[module.__name__] = module
