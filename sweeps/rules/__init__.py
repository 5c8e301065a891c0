"""The rules that say why a point cannot run. Each returns its reason, or None."""

from collections.abc import Callable

from megasweep.sweeps.rules import (
    activations,
    attention,
    combinations,
    communication,
    dispatching,
    experts,
    layers,
    mesh,
    optimizer,
    pipeline,
    precision,
    profiling,
    training,
    unsupported,
    versions,
)
from megasweep.sweeps.spec.layout import STEPS, Layout
from megasweep.sweeps.spec.settings import Settings

LayoutRule = Callable[[Settings, Layout], str | None]
SettingRule = Callable[[Settings], str | None]

# By the steps in which a plan chooses a layout's values (`layout.STEPS`). A rule stands under the
# last choice that it reads, so that `auto` can leave out the values that break it. An axis with one
# given value has it from the start, so a rule on it may stand under an earlier choice as well.
LAYOUT_RULES: dict[str, tuple[LayoutRule, ...]] = {
    "mesh": (
        mesh.mesh_fills_gpus,
        mesh.tp_divides_heads,
        mesh.tp_fits_query_groups,
        mesh.tp_divides_ffn,
        experts.tp_divides_shared_expert,
        mesh.cp_needs_te,
        mesh.cp_divides_sequence,
        mesh.all_to_all_cp_divides_heads,
        layers.recurrent_heads_are_split,
        mesh.launches_stay_in_order,
        versions.version_shares_query_groups,
        combinations.offloaded_layers_have_one_stage,
        versions.version_splits_sequence,
    ),
    "stages": (
        pipeline.pp_divides_layers,
        pipeline.uneven_stages_share_the_rest,
        pipeline.stages_are_set_one_way,
        pipeline.written_layout_fits,
        pipeline.hybrid_chunks_fit,
        pipeline.deferred_gradient_needs_pp,
        versions.version_takes_only_end_stages,
    ),
    "sp": (mesh.sp_needs_tp, mesh.sp_divides_sequence, experts.experts_need_sp),
    "micro_batch_size": (mesh.dp_divides_batch, precision.fp8_shapes_align),
    "vpp": (
        pipeline.vpp_agrees_with_flags,
        pipeline.vpp_needs_pp,
        pipeline.vpp_divides_stages,
        pipeline.balanced_layout_fills_chunks,
        pipeline.micro_batches_fill_the_rounds,
    ),
    "ep": (
        experts.ep_divides_experts,
        dispatching.expert_overlap_has_its_schedule,
        versions.version_has_fp16_experts,
    ),
    "etp": (
        experts.etp_needs_experts,
        experts.etp_divides_expert_ffn,
        experts.split_experts_have_no_bias,
        experts.expert_grid_divides_gpus,
        precision.fp8_expert_shapes_align,
        combinations.optimizer_instances_divide_replicas,
    ),
    "dispatcher": (
        dispatching.dispatcher_needs_experts,
        dispatching.flex_dispatcher_has_ranks,
        dispatching.flex_dispatcher_moves_bf16,
        dispatching.dispatcher_takes_flags,
        unsupported.axes_have_stand_ins,
        versions.version_dispatches,
    ),
    "ep_overlap": (
        dispatching.expert_overlap_has_its_schedule,
        dispatching.expert_overlap_suits_the_job,
        unsupported.axes_have_stand_ins,
    ),
    "recompute": (
        activations.distributed_activations_are_recomputed,
        activations.full_recompute_is_allowed,
        activations.modules_are_recomputed_selectively,
        combinations.offloaded_layers_are_not_recomputed,
        versions.version_recomputes,
    ),
    "recompute_modules": (
        activations.modules_are_recomputed_selectively,
        activations.recomputed_modules_are_allowed,
        precision.delayed_scaling_recomputes_whole_modules,
        unsupported.axes_have_stand_ins,
        versions.version_recomputes,
    ),
    "offload_modules": (
        activations.offloaded_modules_are_allowed,
        unsupported.axes_have_stand_ins,
    ),
    "fsdp": (
        optimizer.fsdp_has_one_stage,
        optimizer.fsdp_suits_the_job,
        unsupported.axes_have_stand_ins,
    ),
    "distributed_optimizer": (
        optimizer.distributed_optimizer_is_not_sgd,
        optimizer.gathered_fp8_weights_are_sharded,
        optimizer.precision_aware_optimizer_is_sharded,
        versions.version_shards_muon,
    ),
    "overlap_grad_reduce": (versions.version_overlaps_gradients,),
    "overlap_param_gather": (
        communication.param_gather_follows_grad_reduce,
        communication.early_gather_is_interleaved,
    ),
    "precision_aware_optimizer": (
        optimizer.precision_aware_optimizer_is_sharded,
        optimizer.narrow_state_is_precision_aware,
        optimizer.offloaded_optimizer_is_precision_aware,
        unsupported.axes_have_stand_ins,
    ),
    "optimizer_offload": (
        optimizer.offloaded_optimizer_is_precision_aware,
        optimizer.offloaded_fp8_weights_scale_late,
        unsupported.axes_have_stand_ins,
    ),
    "tp_comm_overlap": (
        communication.tp_overlap_needs_sp,
        communication.tp_overlap_needs_te,
        communication.tp_overlap_stays_in_a_node,
        communication.tp_overlap_has_multicast,
        communication.tp_overlap_takes_recipe,
        unsupported.tp_overlap_needs_gpu,
    ),
    "attention_backend": (attention.backend_can_run,),
}
# This rule reads every axis, so it comes after the last choice.
LAYOUT_RULES[STEPS[-1]] = (*LAYOUT_RULES.get(STEPS[-1], ()), versions.version_has_layout_flags)
SETTING_RULES: tuple[SettingRule, ...] = (
    training.heads_divide_hidden,
    training.query_groups_divide_heads,
    training.positions_cover_sequence,
    training.lr_decays_downwards,
    training.budget_has_one_unit,
    training.batch_schedule_is_read,
    training.warmup_ends_in_time,
    training.warmup_has_one_length,
    training.last_step_is_logged,
    training.data_has_one_source,
    training.validation_has_data,
    training.vocabulary_covers_data,
    experts.router_has_enough_experts,
    experts.top_one_router_learns,
    experts.expert_width_needs_experts,
    experts.pattern_covers_layers,
    experts.router_groups_divide_experts,
    experts.expert_bias_needs_sigmoid,
    experts.shared_expert_has_no_bias,
    layers.one_activation,
    layers.latent_attention_stands_alone,
    layers.mtp_has_rotary_positions,
    layers.lists_cover_layers,
    layers.hybrid_pattern_agrees,
    layers.delta_net_is_whole,
    layers.mamba_is_whole,
    optimizer.fsdp_has_connections,
    unsupported.trainer_reads_flags,
    unsupported.trainer_builds_the_model,
    unsupported.trainer_builds_mtp,
    unsupported.hybrid_has_its_script,
    unsupported.flags_have_stand_ins,
    precision.latent_attention_needs_te,
    precision.fp8_needs_te,
    precision.recipe_is_emulated,
    precision.delayed_scaling_covers_all_layers,
    precision.gpu_has_recipe,
    precision.gpu_has_bf16,
    precision.nvfp4_needs_bf16,
    communication.gathered_mxfp8_weights_share_a_buffer,
    versions.version_has_flags,
    versions.version_has_expert_biases,
    versions.version_groups_any_gemm,
    combinations.fused_cross_entropy_is_native,
    combinations.local_rms_norm_is_plain,
    combinations.attention_variant_needs_te,
    versions.version_combines_flags,
    profiling.profiler_suits_the_device,
    profiling.profile_has_steps,
)
# A point that breaks one of these still runs, with a warning.
LAYOUT_WARNINGS: tuple[LayoutRule, ...] = (
    attention.falls_back_to_unfused,
    attention.latent_gradient_is_unsummed,
    activations.modules_are_in_the_model,
    dispatching.deepep_knows_the_group,
    optimizer.fsdp_reads_the_start,
    profiling.profiled_ranks_exist,
)
SETTING_WARNINGS: tuple[SettingRule, ...] = (
    versions.version_is_known,
    versions.flags_are_known,
    combinations.axes_agree_with_flags,
    training.attention_reads_the_mask,
    training.budget_is_nearly_kept,
    training.data_covers_budget,
    training.every_split_has_a_document,
    training.decay_follows_budget,
    training.batch_divides_common_batch,
    training.evaluations_are_as_asked,
    training.long_job_has_its_batch,
    training.wsd_decay_is_read,
    layers.settings_have_their_layers,
    layers.mamba_may_be_whole,
    unsupported.script_is_here,
    unsupported.hybrid_has_kernels,
    unsupported.rope_scaling_is_read,
    profiling.profiler_is_started,
    profiling.profiler_outlasts_its_steps,
    profiling.memory_history_leaves_no_time,
)


def setting_reasons(settings: Settings) -> list[str]:
    return [reason for rule in SETTING_RULES if (reason := rule(settings))]


def layout_warnings(settings: Settings, layout: Layout) -> list[str]:
    return [warning for rule in LAYOUT_WARNINGS if (warning := rule(settings, layout))]


def setting_warnings(settings: Settings) -> list[str]:
    return [warning for rule in SETTING_WARNINGS if (warning := rule(settings))]


def decides_layouts(key: str) -> bool:
    """Whether a config key can change which layouts are valid."""
    return "batch" in key or not key.startswith(("env.", "data.", "train.", "fp8."))
