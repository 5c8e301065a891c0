"""Rules for the Megatron release that a sweep is meant for. The other rules are the newest's."""

from collections.abc import Mapping
from typing import Any

from megasweep.sweeps.flag_table import Release
from megasweep.sweeps.layout import Layout
from megasweep.sweeps.megatron_args import layout_flags, setting_flags, start_flags
from megasweep.sweeps.settings import Settings
from megasweep.sweeps.versions import WHEEL_RELEASE, Target, target_of


def _findings(target: Target, flags: Mapping[str, Any], *, fatal: bool) -> str | None:
    passed = ((k, v) for k, v in flags.items() if v is not None and v is not False)
    found = (target.judge(name, value) for name, value in passed)
    return ". ".join(f.text for f in found if f and f.is_fatal == fatal) or None


def _shared_flags(s: Settings) -> Mapping[str, Any]:
    if target_of(s).release == WHEEL_RELEASE:  # which megasweep's own flags are written for
        return s.megatron.args
    return (start_flags(s)[1] if s.shares_start else {}) | setting_flags(s)


def version_has_flags(s: Settings) -> str | None:
    return _findings(target_of(s), _shared_flags(s), fatal=True)


def version_has_layout_flags(s: Settings, at: Layout) -> str | None:
    target = target_of(s)
    if target.release == WHEEL_RELEASE:
        return None
    return _findings(target, layout_flags(s, at), fatal=True)


def flags_are_known(s: Settings) -> str | None:
    return _findings(target_of(s), _shared_flags(s), fatal=False)


def version_is_known(s: Settings) -> str | None:
    return target_of(s).warning


def _before(minor: int, s: Settings, need: str) -> str | None:
    release, lifted = target_of(s).release, Release(0, minor)
    return f"Megatron {release} {need}; {lifted} and later do not" if release < lifted else None


def version_shares_query_groups(s: Settings, at: Layout) -> str | None:
    groups = s.model.num_query_groups
    if groups and at.tp > groups and at.tp % groups == 0:
        return _before(16, s, f"needs tp={at.tp} to divide the {groups} query groups")
    return None


def version_frees_launch_order(s: Settings, at: Layout) -> str | None:
    value = s.env.get("CUDA_DEVICE_MAX_CONNECTIONS")
    is_blackwell = (s.hardware.compute_capability or 0) >= 10
    if at.tp > 1 and is_blackwell and value is not None and str(value) != "1":
        return _before(13, s, "needs env.CUDA_DEVICE_MAX_CONNECTIONS=1 for tp on Blackwell too")
    return None


def version_takes_only_end_stages(s: Settings, at: Layout) -> str | None:
    if at.pp == 2 and at.first_stage_layers and at.last_stage_layers:
        return _before(13, s, "needs a stage between first_stage_layers and last_stage_layers")
    return None


def version_has_fp16_experts(s: Settings, at: Layout) -> str | None:
    if at.ep > 1 and s.dtype == "fp16":
        return _before(16, s, f"needs another dtype than fp16 for ep={at.ep}")
    return None


def version_has_expert_biases(s: Settings) -> str | None:
    if s.model.num_experts and not s.model.disable_bias_linear:
        return _before(15, s, "needs model.disable_bias_linear=true for experts")
    return None


def version_groups_any_gemm(s: Settings) -> str | None:
    if s.megatron.args.get("moe_grouped_gemm") and s.dtype != "bf16":
        return _before(16, s, "needs dtype=bf16 for moe_grouped_gemm")
    return None
