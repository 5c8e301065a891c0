"""The flags and variables that a small run on a CPU has to leave out, and why."""

import functools
import re

# Whole names. Megatron's parser still sees these flags, with their real values.
_LEFT_OUT_FLAGS = {
    "needs a GPU or its libraries": r"""
        .*(fp8|fp4|tp_comm|cuda_graph|nccl|sharp|nvtx|deepep|hybridep|kitchen|triton|flash).*
        | .*(fsdp|hsdp|offload|paged_stash|flex_dispatcher|memory_history|straggler).*
        | (?!no_|disable_).*(fusion|fused|grouped_gemm|single_grouped).*
        | (use_)?(te|transformer_engine)_.* | .*_(at_start|at_end)_in_bf16 | first_last_layers_bf16
        | use_precision_aware_optimizer | (main_grads|main_params|exp_avg|exp_avg_sq)_dtype
        | .*_sharding_strategy | overlap_cpu_optimizer_d2h_h2d | overlap_moe_expert_parallel_comm
        | delay_wgrad_compute | overlap_dispatch_backward_with_experts_wgrad | ep_overlap_.*
        | defer_embedding_wgrad_compute | wgrad_deferral_limit | moe_expert_rank_capacity_factor
        | (distributed|pipeline_model_parallel_comm)_backend | high_priority_.* | symmetric_ar_type
        | use_ring_exchange_p2p | disable_symmetric_registration | init_model_with_meta_device
        | (use_pytorch_|pytorch_)?profiler?(_.*)? | log_energy | gpu_sniff_test_interval
        | log_device_memory_used | batch_invariant_mode | attention_backend | spec
        | apply_layernorm_1p | qk_clip.* | log_max_attention_logit | multi_latent_attention
        | rope_type | moe_latent_size | moe_router_padding_for_.* | fp32_residual_connection
        | experimental_attention_variant | linear_attention_freq
        | cp_comm_type | .*context_parallel.* | max_seqlen_per_dp_cp_rank
        | async_(save|strategy|ckpt_.*) | use_persistent_ckpt_worker | replication.*
        | enable_ft_package | calc_ft_timeouts | inprocess_.* | adlr_autoresume.*
    """,
    "belongs to the real data, files or services": r"""
        .*_(path|dir|file|filename|cfg) | save | load | pretrained_checkpoint | finetune | ckpt_step
        | use_(checkpoint|mp_args_from_checkpoint)_.* | exit_on_missing_checkpoint
        | no_initialization | skip_train | enable_msc
        | load_main_params_from_ckpt | moe_use_upcycling | non_persistent_.* | ckpt_convert_.*
        | .*tokenizer.* | tiktoken_.* | (fim|sft|logits|wandb|one_logger)(_.*)? | num_workers
        | dataloader_(fast_cache_load|defer_npy_index_mmap|inter_document_masking)
        | (full|multiple)_validation.* | validation_set_names
    """,
    "depends on the real size or length": r"""
        rampup_batch_size | step_batch_size_schedule | eval_(global|micro)_batch_size
        | exit_(interval|duration_in_mins) | phase_transition_iterations | iterations_to_skip
        | num_distributed_optimizer_instances | .*_num_weight_shards | padded_vocab_size
        | encoder_(num_layers|seq_length) | mrope_section
    """,
}
_PATTERNS = {why: re.compile(names, re.VERBOSE) for why, names in _LEFT_OUT_FLAGS.items()}
_GPU_VALUES = {
    "moe_token_dispatcher_type": "flex",
    "cross_entropy_fusion_impl": "te",
    "optimizer": ".*(muon|lion|soap).*",
    "recompute_modules": ".*(layernorm|mla_up_proj|moe_act).*",
}
# These name the cluster's network and cores, or the backend that the rehearsal does not force.
_CLUSTER_VARIABLES = re.compile(r"GLOO_.*|(OMP|MKL)_NUM_THREADS|NVTE_(FLASH|FUSED|UNFUSED)_ATTN")
_IMAGE_VARIABLES = re.compile(r"(PYTHON|LD_LIBRARY_)?PATH|PYTHONHOME|LD_PRELOAD")
_GPU_VARIABLES = re.compile(r"(NVTE|NCCL|TORCH_NCCL|CUDA|CUDNN|CUBLAS|PYTORCH_CUDA|UB|UCX|FI)_.*")


def why_left_out(flag: str, value: object) -> str | None:
    if flag in _GPU_VALUES and re.fullmatch(_GPU_VALUES[flag], str(value)):
        return next(iter(_PATTERNS))
    return _why_by_name(flag)


@functools.cache
def _why_by_name(flag: str) -> str | None:
    return next((why for why, names in _PATTERNS.items() if names.fullmatch(flag)), None)


def is_for_the_cluster(variable: str, *, has_image: bool) -> bool:
    """Whether it could break a run on this machine."""
    in_image = has_image and _IMAGE_VARIABLES.fullmatch(variable)
    return bool(in_image or _CLUSTER_VARIABLES.fullmatch(variable))


def is_for_gpus(variable: str) -> bool:
    """Whether nothing on a CPU reads it."""
    return bool(_GPU_VARIABLES.fullmatch(variable))
