"""Check a composed config against `Settings`, and say what is wrong in the user's terms."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from omegaconf import MISSING
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from megasweep.sweeps.errors import UsageError, choices
from megasweep.sweeps.spec.layout import AXES, config_key
from megasweep.sweeps.spec.schedule import with_nulls_filled, with_steps_counted
from megasweep.sweeps.spec.settings import Settings

_SETTINGS = TypeAdapter(Settings)
SECTIONS = {
    field.name: [inner.name for inner in dataclasses.fields(field.type)]
    for field in dataclasses.fields(Settings)
    if dataclasses.is_dataclass(field.type)
}
_AXES = [config_key(axis) for axis in AXES if axis != "gpus"]
_OF_THE_PLANNER = ("late_values", "swept")
TOP_LEVEL = [f.name for f in dataclasses.fields(Settings) if f.name not in _OF_THE_PLANNER]


def validate(config: dict[str, Any]) -> Settings:
    try:
        return with_steps_counted(_SETTINGS.validate_python(with_nulls_filled(config)))
    except ValidationError as error:
        raise usage_error(error, _key_path) from None


def usage_error(error: ValidationError, key_of: Callable[[list[str]], list[str]]) -> UsageError:
    """Turn pydantic's error into a line for each setting. `key_of` maps its locations to keys."""
    problems: dict[str, str] = {}
    for detail in error.errors():  # a union fails once for each member, and the first says enough
        path = key_of([str(part) for part in detail["loc"]])
        problems.setdefault(".".join(path), _describe(path, detail))
    return UsageError("\n".join(problems.values()))


def _key_path(path: list[str]) -> list[str]:
    if not path or path[:2] == ["megatron", "args"]:
        return path[:3]
    return path[: 2 if path[0] in SECTIONS or path[0] in ("env", "sharding") else 1]


def _describe(path: list[str], detail: ErrorDetails) -> str:
    key, value = ".".join(path), detail["input"]
    if detail["type"] == "unexpected_keyword_argument" or key in _OF_THE_PLANNER:
        return unknown_key(path)
    if key and value is None and any(isinstance(part, int) for part in detail["loc"]):
        return f"{key} has an entry that is empty or null. Remove it, or give it a value."
    if detail["type"] == "missing" or value == MISSING or (key and value is None):
        fault = "cannot be empty or null" if value is None else "is not set"
        return f"{key} {fault}. Give it a value in its config file, or with {key}=VALUE."
    problem = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    problem = problem.partition(", unable to")[0].partition(", got a")[0]
    if not key:
        return f"{problem}."
    if key in SECTIONS or isinstance(value, dict):
        return f"{key}: {problem}."
    if key in _AXES or key in ("parity", "validate"):
        if detail["type"].startswith("bool"):
            problem = "it should be true, false or auto"
        elif "auto" not in problem:
            problem += ", or auto"
    return f"{key}={value} is not valid: {problem}."


def unknown_key(path: Sequence[str]) -> str:
    *parents, key = path
    message = f"Unknown key {'.'.join(path)}."
    if not parents:
        homes = [f"{section}.{key}" for section, keys in SECTIONS.items() if key in keys]
        if key == "sweep":
            return f"{message} In a file, choose one with `- override /sweep: NAME` in `defaults:`."
        return f"{message} {choices(homes[0] if homes else key, [*homes[:1], *TOP_LEVEL, 'sweep'])}"
    if parents[0] == "workload":
        return f"{message} `megasweep run workload=NAME --cfg job` lists a workload's settings."
    message += f" {choices(key, SECTIONS.get(parents[0], []))}"
    if parents[0] in ("model", "train"):
        message += f" Any other Megatron flag goes in +megatron.args.{key}=VALUE."
    return message
