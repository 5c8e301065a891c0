"""What each of Megatron's flags affects, from the table in flags.toml."""

import functools
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

ARGS = "megatron.args."  # the prefix of a flag's config key

Effect = Literal["model", "data", "training", "speed", "nothing", "unknown"]
PathUse = Literal["datasets", "output folder", "output file", "input"]


@dataclass(frozen=True, kw_only=True)
class FlagEffects:
    """One line of the table.

    `affects` decides which runs are compared:
      model     It changes the architecture, so the runs are not ranked together.
      data      It changes the data or the batch, so the runs are not ranked together.
      training  A step does the same work but learns otherwise, so the losses are not compared.
      speed     It is another way to compute the same thing, which `check` puts to the test.
      nothing   It is about logs, checkpoints or inference.
      unknown   It is a fork's flag. To be safe, runs that differ in it are kept apart.
    """

    affects: Effect = "unknown"
    setting: str | None = None  # the config key that is its home, if it has one
    path: PathUse | None = None  # what Megatron does with the paths that it takes
    is_predicted: bool = True  # False if it changes memory or work in a way that is not modelled
    # The part of the memory that such a flag may shrink. Otherwise it can only add to it.
    may_save: Literal["activations", "optimizer", "anything"] | None = None
    is_shown: bool = False  # a log's settings include it even at its default
    cpu_lacks: str | None = None  # what it needs that has no stand-in kernel
    rehearsal_lacks: Literal["gpu", "te", "files", "size"] | None = None
    map_lacks: str | None = None  # what it does that the sharding map leaves out


_TABLE: dict[str, dict[str, Any]] = tomllib.loads(
    Path(__file__).with_name("flags.toml").read_text()
)
FLAGS = {name: FlagEffects(**fields) for name, fields in _TABLE["flags"].items()}
_BY_SETTING = {effects.setting: effects for effects in FLAGS.values()}
# These settings have no flag of the same name. Any other that has none only changes the speed.
_OTHER_SETTINGS: dict[str, Effect] = {"model": "model", "data": "data", "parity": "training"}


def effects_of(flag: str, value: object = True) -> FlagEffects:
    """Return the effects of a flag with this value. A flag that is switched off has none."""
    if value is None or value is False:
        return FlagEffects(affects="nothing")
    return _effects_of(flag, str(value))


@functools.cache
def _effects_of(flag: str, value: str) -> FlagEffects:
    section, text = ("values", f"{flag}={value}") if flag in FLAGS else ("forks", flag)
    effects = FLAGS.get(flag, FlagEffects())
    for pattern, fields in _TABLE[section].items():
        if re.fullmatch(pattern, text):
            effects = replace(effects, **fields)
    return effects


def effect_of_setting(key: str) -> Effect:
    """Return what a config key affects, such as `train.lr` or `megatron.args.window_size`."""
    if key.startswith(ARGS):
        return effects_of(key.removeprefix(ARGS)).affects
    section, _, name = key.partition(".")
    if known := _BY_SETTING.get(key) or (section == "train" and FLAGS.get(name)):
        return known.affects
    # A budget, such as train.tokens, acts only through the flags that it decides.
    return _OTHER_SETTINGS.get(section, "nothing" if section == "train" else "speed")


def args_in(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `megatron.args` among a run's flat settings, without the prefix."""
    return {k.removeprefix(ARGS): v for k, v in settings.items() if k.startswith(ARGS)}
