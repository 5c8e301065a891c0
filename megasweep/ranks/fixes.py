"""Patch an imported Megatron, on any device, where it is wrong or would need Apex or `make`."""

import copy
import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import torch
from megatron.core import datasets, tensor_parallel
from megatron.core.datasets import gpt_dataset
from megatron.core.datasets import utils as dataset_utils
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from . import log
from .patching import Function, do_nothing, wrap


def install() -> None:
    # Megatron would run `make` for its dataset indexer. The wheel has the library but no Makefile.
    # A checkout has the Makefile, but may be read-only, or shared by runs that start together.
    if importlib.util.find_spec("megatron.core.datasets.helpers_cpp") is None:
        datasets.__path__.append(str(_compile_indexer(Path(datasets.__path__[0], "helpers.cpp"))))
    dataset_utils.compile_helpers = do_nothing
    wrap(WrappedTorchNorm, "__new__", _build_sequence_parallel_norm)
    wrap(gpt_dataset.GPTDataset, "_get_num_epochs", _count_epochs, optional=True)


def _count_epochs(count: Function, dataset: Any, tokens_per_epoch: int) -> Any:
    """For a split without a document, Megatron would count for ever."""
    if not tokens_per_epoch and dataset.num_samples is not None:
        raise ValueError(
            f"the {dataset.index_split.name} split of {dataset.dataset_path} has no document. "
            "Use more documents, or another train.split."
        )
    return count(dataset, tokens_per_epoch)


def _compile_indexer(source: Path) -> Path:
    """Compile `source` once for this Python, and return the cache folder that holds the result."""
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    cache = os.environ.get("MEGASWEEP_CACHE") or Path.home() / ".cache" / "megasweep"
    folder = Path(cache, f"dataset-helpers-{digest}")
    library = folder / f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            log.say(f"compiling {source} into {folder}")
            pybind11 = Path(torch.__file__).parent / "include"  # torch ships its headers
            includes = [f"-I{pybind11}", f"-I{sysconfig.get_path('include')}"]
            compiler = [os.environ.get("CXX", "c++"), "-O3", "-shared", "-std=c++17", "-fPIC"]
            partial = folder / "partial"
            subprocess.run([*compiler, *includes, source, "-o", partial], check=True)
            partial.replace(library)
    return folder


def _build_sequence_parallel_norm(
    build: Function, cls: type, config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Without Apex, Megatron falls back on torch's norms and then refuses sequence parallelism.

    All that they lack is the tag which makes Megatron sum their gradients over tp.
    """
    if not config.sequence_parallel:
        return build(cls, config, *args, **kwargs)
    accepted = copy.copy(config)
    accepted.sequence_parallel = False
    norm = build(cls, accepted, *args, **kwargs)
    for parameter in norm.parameters():
        parameter.sequence_parallel = True
    return norm


def allow_expert_biases(arguments: list[str]) -> None:
    """An expert adds its bias in place, which autograd forbids on the view that it is given.

    Megatron's own layer makes that view in a sum over a single rank, and TE's layer always.
    """

    def reduce_among_several(reduce: Function, tensor: Any, **kwargs: Any) -> Any:
        group = kwargs.get("group")
        return tensor if group is not None and group.size() == 1 else reduce(tensor, **kwargs)

    def copy_outputs(build: Function, experts: Any, *args: Any, **kwargs: Any) -> None:
        build(experts, *args, **kwargs)
        for expert in experts.local_experts:
            expert.linear_fc2.register_forward_hook(lambda _, __, out: (out[0].clone(), out[1]))

    if "--num-experts" in arguments and "--disable-bias-linear" not in arguments:
        from megatron.core.transformer.moe.experts import SequentialMLP

        name = "reduce_from_tensor_model_parallel_region"
        wrap(tensor_parallel.layers, name, reduce_among_several)
        if "transformer_engine" in arguments:
            wrap(SequentialMLP, "__init__", copy_outputs)


def sum_latent_position_gradients(arguments: list[str]) -> None:
    """Without sp, Megatron lets the copies of latent attention's down projection drift apart.

    All heads share the rotary part of their keys, but each tp rank keeps only the gradient from its
    own heads. With sp, the gather of that part sums it.
    """
    from megatron.core.transformer import multi_latent_attention as latent

    def project_and_sum(project: Function, layer: Any, hidden: Any) -> Any:
        query, key_value = project(layer, hidden)
        config = layer.config
        if config.sequence_parallel or config.tensor_model_parallel_size == 1:
            return query, key_value
        widths = [config.kv_lora_rank, config.qk_pos_emb_head_dim]
        if key_value.shape[-1] < sum(widths):  # as the layer itself would do next
            key_value = tensor_parallel.gather_from_tensor_model_parallel_region(key_value)
        content, position = key_value.split(widths, -1)
        position = tensor_parallel.copy_to_tensor_model_parallel_region(position, layer.tp_group)
        return query, torch.cat([content, position], -1)

    if "--multi-latent-attention" in arguments:
        for kind in (latent.MLASelfAttention, latent.FusedMLASelfAttention):
            wrap(kind, "_qkv_down_projection", project_and_sum)


def resume_dropout_on_cpu() -> None:
    """A data loader draws a seed as it starts, from the generator that a CPU's dropout shares."""
    from megatron.training import training

    def keeping_state(build: Function, *args: Any, **kwargs: Any) -> Any:
        with torch.random.fork_rng(devices=[], enabled=bool(training.get_args().iteration)):
            return build(*args, **kwargs)

    wrap(training, "build_train_valid_test_data_iterators", keeping_state)
