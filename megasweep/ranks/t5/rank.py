"""Load, shard and time the encoder in each rank, then compare it with the unsharded one."""

import math
import os
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh

from .. import timing
from .checkpoint import load_encoder
from .sharding import Split, release_memory, shard

_PAD, _END, _FIRST_WORD = 0, 1, 2


@dataclass(frozen=True, kw_only=True)
class Spec:
    source: str
    sizes: dict[str, Any]  # by the config's keys, such as num_layers
    seq_length: int
    batch: int  # for each dp rank
    seed: int
    dtype: Literal["fp32", "bf16", "fp16"]
    dp: int
    tp: int
    plan: dict[str, Split]
    device: str
    process_group: str
    compile_backend: str | None
    warmup: int
    calls: int
    tolerance: float


def run(**settings: Any) -> None:
    spec = Spec(**settings)
    torch.set_grad_enabled(False)
    mesh = _init_mesh(spec)
    inputs = _seeded_inputs(spec, mesh["dp"].get_local_rank())
    measured = _time(spec, inputs, mesh)
    timing.report(measured)
    release_memory()
    _report_parity(spec, _largest_difference(spec, inputs, measured.output, mesh))
    distributed.barrier()  # no rank closes its connections while another still uses them
    distributed.destroy_process_group()


def _init_mesh(spec: Spec) -> Any:
    device = getattr(torch, spec.device, None)
    if not (hasattr(device, "is_available") and device and device.is_available()):
        raise RuntimeError(f"this node's torch {torch.__version__} has no {spec.device} device")
    if spec.device == "cuda":  # other backends choose theirs as they start
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(spec.process_group)
    return init_device_mesh(spec.device, (spec.dp, spec.tp), mesh_dim_names=("dp", "tp"))


def _time(spec: Spec, inputs: dict[str, Any], mesh: Any) -> timing.Timing:
    encoder = load_encoder(spec.source, spec.sizes, spec.dtype)
    shard(encoder, spec.plan, mesh)
    release_memory()
    if spec.compile_backend:
        encoder = torch.compile(encoder, backend=spec.compile_backend, dynamic=False)
    return timing.time_calls(
        lambda: encoder(**inputs).last_hidden_state,
        warmup=spec.warmup,
        calls=spec.calls,
        device=spec.device,
    )


def _report_parity(spec: Spec, difference: float) -> None:
    if math.isfinite(difference):
        message = (
            f"its output differs from the unsharded model's by {difference:.2g} (relative L2), "
            f"and {spec.tolerance:g} is allowed in {spec.dtype}"
        )
    else:
        message = f"its output, or the unsharded model's, is not finite in {spec.dtype}"
    timing.report_check("parity", difference <= spec.tolerance, message, difference, spec.tolerance)


def _seeded_inputs(spec: Spec, dp_rank: int) -> dict[str, Any]:
    """Return this dp rank's share of the batch. Up to half of each sequence is padding."""
    generator = torch.Generator().manual_seed(spec.seed)
    count, length = spec.dp * spec.batch, spec.seq_length
    ids = torch.randint(_FIRST_WORD, spec.sizes["vocab_size"], (count, length), generator=generator)
    # Never the full length: without padding, transformers drops the mask and runs other code.
    shortest = math.ceil(length / 2)
    lengths = torch.randint(shortest, max(length, shortest + 1), (count, 1), generator=generator)
    mask = torch.arange(length) < lengths
    ids = ids.scatter(1, lengths - 1, _END).masked_fill(~mask, _PAD)
    share = slice(dp_rank * spec.batch, (dp_rank + 1) * spec.batch)
    return {
        "input_ids": ids[share].to(spec.device),
        "attention_mask": mask[share].long().to(spec.device),
    }


def _largest_difference(spec: Spec, inputs: dict[str, Any], output: Any, mesh: Any) -> float:
    """Return the worst relative L2 error of any sequence on any rank. A NaN counts as infinite."""
    tp_mesh = mesh["tp"]
    if tp_mesh.get_local_rank() == 0:
        reference = _unsharded_output(spec, inputs).float().contiguous()
    else:
        reference = torch.empty(output.shape, dtype=torch.float32, device=spec.device)
    distributed.broadcast(reference, group=tp_mesh.get_group(), group_src=0)
    padding = inputs["attention_mask"].unsqueeze(-1) == 0

    def norms(hidden: Any) -> Any:
        return hidden.masked_fill(padding, 0).flatten(1).norm(dim=1)

    errors = norms(output.float() - reference) / norms(reference)
    worst = errors.nan_to_num(nan=math.inf, posinf=math.inf).max().reshape(1)
    distributed.all_reduce(worst, distributed.ReduceOp.MAX)
    return float(worst.item())


def _unsharded_output(spec: Spec, inputs: dict[str, Any]) -> Any:
    """One block at a time is on the device, so the whole model need not fit on it."""
    encoder = load_encoder(spec.source, spec.sizes, spec.dtype)

    def fetch(block: Any, *_: Any) -> None:
        block.to(spec.device)

    def drop(block: Any, *_: Any) -> None:
        block.to("meta")

    for block in encoder.block:
        block.register_forward_pre_hook(fetch)
        block.register_forward_hook(drop)
    fetch(encoder.embed_tokens)
    fetch(encoder.final_layer_norm)
    return encoder(**inputs).last_hidden_state
