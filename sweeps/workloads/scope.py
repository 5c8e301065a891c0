"""Which of the shared settings apply to a workload, and what happens to the others."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from megasweep.sweeps.files import BUILT_IN
from megasweep.sweeps.megatron.cuda_variables import with_one_connection
from megasweep.sweeps.spec.layout import AXES, DEFAULTS, Layout, config_key
from megasweep.sweeps.spec.settings import Settings

_SECTIONS = ("model", "train", "fp8", "data", "megatron")
_DEFAULT_MODEL = "gpt_tiny"
_CHOSEN = {"auto", "usual"}


def covers(keys: Iterable[str], key: str) -> bool:
    """Return whether `key` is one of `keys`, or lies in a section that is."""
    return any(key == own or key.startswith(f"{own}.") for own in keys)


def touches(keys: Iterable[str], section: str) -> bool:
    """Return whether any of `keys` is this section, or lies in it."""
    return any(covers([section], key) for key in keys)


def without(settings: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Leave these keys and sections out of flat settings."""
    return {key: value for key, value in settings.items() if not covers(keys, key)}


def flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings and dataclasses to dotted config keys."""
    found: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        inner = vars(value) if dataclasses.is_dataclass(value) else value
        found |= flat(inner, f"{key}.") if isinstance(inner, Mapping) else {key: value}
    return found


def shared_settings(s: Settings) -> dict[str, Any]:
    """Return the settings that any workload may use, by config key, without the layout's axes."""
    found = flat({key: getattr(s, key) for key in ("dtype", "impl", "parity", *_SECTIONS)})
    del found["train.micro_batch_size"]
    return found


@functools.cache
def _default_settings() -> dict[str, Any]:
    config = yaml.safe_load((BUILT_IN / "config.yaml").read_text())
    config["model"] |= yaml.safe_load((BUILT_IN / "model" / f"{_DEFAULT_MODEL}.yaml").read_text())
    found = flat({key: config[key] for key in ("parity", *_SECTIONS)})
    return found | {"model.name": _DEFAULT_MODEL, "fp8.name": "none"}


def _default(axis: str) -> Any:
    if axis == "micro_batch_size":
        return _default_settings()["train.micro_batch_size"]
    return DEFAULTS.get(axis, 1)


def _unused(s: Settings) -> list[str]:
    uses = s.workload.uses()
    return [axis for axis in AXES if axis != "gpus" and not covers(uses, config_key(axis))]


def without_unused_autos(s: Settings) -> Settings:
    """Replace `auto` by the default on each axis that does not apply to the workload."""
    axes = {
        axis: tuple(dict.fromkeys(_default(axis) if v in _CHOSEN else v for v in given))
        for axis in _unused(s)
        if _CHOSEN.intersection(given := s.axis_values(axis))
    }
    # What `auto` chooses suits Megatron. Another program may need its kernels to start in order.
    return with_one_connection(s.with_axes(**axes))


def unused_axes(s: Settings, at: Layout) -> str | None:
    """Reject a layout that changes an axis which the workload does not use."""
    given = [
        f"gpus={at.gpus}, which makes dp={value},"
        if axis == "dp" and s.parallel.dp is None
        else f"{config_key(axis)}={str(value).lower()}"
        for axis in _unused(s)
        if (value := getattr(at, axis)) not in (None, _default(axis))
    ]
    return "; ".join(_does_not_apply(s, setting) for setting in given) or None


def used_keys(s: Settings) -> tuple[str, ...]:
    """Return the workload's keys and the seed, and `train.tokens` where it can set the steps."""
    uses = s.workload.uses()
    return (*uses, "train.seed", *["train.tokens"] * covers(uses, "train.train_iters"))


def unused_settings(s: Settings, *also_used: str) -> list[str]:
    """Return a reason for each changed setting that the workload does not use."""
    uses, on_cpu = (*used_keys(s), *also_used), s.hardware.is_cpu
    automatic = {"dtype": "fp32" if on_cpu else "bf16", "impl": "local" if on_cpu else "te"}
    defaults = _default_settings() | automatic
    changed = {
        key: value
        for key, value in without(shared_settings(s), *uses).items()
        if value != defaults.get(key) and (key, value) != ("parity", False)
    }
    for group in ("model", "fp8"):  # an option brings many keys, of which some may apply
        if (option := changed.pop(f"{group}.name", None)) is not None:
            changed = without(changed, group)
            changed |= {} if touches(uses, group) else {group: option}
    if s.trackers:  # the writers are Megatron's
        changed["trackers"] = f"[{','.join(s.trackers)}]"
    if s.preset.name != "none":  # its other settings would only bury this reason
        changed = {"preset": s.preset.name}
    return [_does_not_apply(s, f"{key}={value}") for key, value in changed.items()]


def _does_not_apply(s: Settings, setting: str) -> str:
    return f"{setting} does not apply to workload={s.workload.name}"
