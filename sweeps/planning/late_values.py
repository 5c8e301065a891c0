"""Let an interpolation read the value that a run will have, and not `auto` or null.

Names, the precision, derived sizes and steps are known for each point, so it is resolved again with
them. A layout's axes and a repeat's seed are known only for each run, so they are read as marks,
which `with_own_values` fills in. A run's folder, name and id stay marks until it is launched.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from megasweep.sweeps.config import trees
from megasweep.sweeps.config.compose import Point
from megasweep.sweeps.config.environment import CONNECTIONS
from megasweep.sweeps.config.scalars import warn_once
from megasweep.sweeps.config.trees import Tree
from megasweep.sweeps.config.validation import SECTIONS, TOP_LEVEL
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.megatron.command_line import shares_start
from megasweep.sweeps.megatron.cuda_variables import chosen_variables
from megasweep.sweeps.planning.grid import implies_vpp
from megasweep.sweeps.rules.training import budget_tokens
from megasweep.sweeps.spec import launch_values
from megasweep.sweeps.spec.axis_flags import with_flags_deciding
from megasweep.sweeps.spec.flag_effects import ARGS
from megasweep.sweeps.spec.flag_homes import OWNED_FLAGS, home_of
from megasweep.sweeps.spec.layout import AXES, DEFAULTS, Layout, config_key
from megasweep.sweeps.spec.schedule import AutomaticBatch
from megasweep.sweeps.spec.settings import ByKey, Settings
from megasweep.sweeps.workloads.loading import load_workload

Values = dict[str, Any]  # by config key

_OF_A_LAUNCH = {
    "run.dir": launch_values.RUN_DIR,
    "run.attempt_dir": launch_values.ATTEMPT_DIR,
    "run.name": launch_values.RUN_NAME,
    "run.id": launch_values.RUN_ID,
}
_AXIS_OF = {config_key(axis): axis for axis in AXES}
_SEED, _BATCH, _CONNECTIONS = "train.seed", "train.global_batch_size", f"env.{CONNECTIONS}"
_MARK = re.compile(f"<<({'|'.join(map(re.escape, [*_AXIS_OF, _SEED, _CONNECTIONS]))})>>")
_KEYWORDS = ("auto", "usual", "implied")
_REFERENCE = re.compile(r"(?<!\\)\$\{([\w.]+)\}")
# These flags count the steps or choose the layouts, so they are read before there are runs.
_READ_EARLY = re.compile(r"_samples$|batch_size|virtual_|pipeline_split|dispatcher|fsdp|offload")
_MOST_PASSES = 8
# Megatron's defaults for the settings that every model has.
_WHEN_NULL = {
    "model.normalization": "LayerNorm",
    "model.norm_epsilon": 1e-5,
    "model.position_embedding_type": "learned_absolute",
    "model.rotary_base": 10000,
}


def resolved(
    point: Point, filled: Callable[[Tree], Tree], settings_from: Callable[[Tree], Settings]
) -> tuple[Tree, Settings]:
    """Resolve a point until what its interpolations read is what its `Settings` hold.

    `filled` gives a config its names and its automatic hardware and precision.
    """
    texts = list(trees.interpolations(point.written))
    computed = [key for text in texts for key in _keys_within_others(text)]

    def read(values: Values) -> Values:
        names = point.interpolated
        return {k: v for k, v in values.items() if computed or k.rpartition(".")[2] in names}

    # A section that is an interpolation, such as `parallel: ${mine}`, has to be read first.
    is_plain = not any(isinstance(point.written.get(name), str) for name in (*SECTIONS, "workload"))
    values = read(_before_validation(point.written if is_plain else point.config, filled))
    for _ in range(_MOST_PASSES):
        _refuse_computing(computed, point.written, values)
        config = point.resolved(values)
        known = read(_before_validation(config, filled))
        if known.keys() - values.keys():  # an interpolation has brought another `auto`
            values, before = values | known, values
            continue
        plain, late = _without_marks(config)
        settings = settings_from(plain)
        known |= read(_after_validation(config, settings))
        if known == values:
            _warn_of_nulls(point.written, config, values)
            return config, replace(settings, late_values=ByKey(late)) if late else settings
        values, before = known, values
    unsettled = next(key for key in values | before if values.get(key) != before.get(key))
    raise UsageError(f"${{{unsettled}}} is read by a setting that decides it. Give that a value.")


def _warn_of_nulls(written: Tree, config: Tree, values: Values) -> None:
    """As in Hydra, a setting without a value reads as None in a text, and takes a flag away."""
    reading = {name: node for name, node in written.items() if "${" in str(node)}
    for key, text in trees.flat(reading).items():
        for read in _REFERENCE.findall(text) if isinstance(text, str) else ():
            is_null = values.get(read, trees.value_at(config, read, default="")) is None
            is_whole = text == f"${{{read}}}"
            if is_null and (not is_whole or key.startswith((ARGS, "env."))):
                effect = "is left out" if is_whole else "has the word None in its place"
                warn_once(f"{read} is not set, so {key}={text} {effect}. Give {read} a value.")


def _mark(key: str) -> str:
    return f"<<{key}>>"


def _before_validation(config: Tree, filled: Callable[[Tree], Tree]) -> Values:
    values: Values = dict(_OF_A_LAUNCH) if "run" not in config else {}  # a user's own key wins
    if config.get("out") is None:
        values["out"] = launch_values.SWEEP_DIR
    if isinstance(batch := trees.value_at(config, _BATCH), AutomaticBatch):
        values[_BATCH] = int(batch)
    done = filled(config)
    sections = {key: done[key] for key in done if done[key] is not config.get(key)}
    values |= {k: v for k, v in trees.flat(sections).items() if v != trees.value_at(config, k)}
    for key, axis in _AXIS_OF.items():
        given = trees.value_at(config, key)
        if isinstance(given, str) and axis != "pipeline_layout" and "${" not in given:
            given = given.split(",")
        if _is_open(axis, given if isinstance(given, list) else [given] * (given is not None)):
            values[key] = _mark(key)
    return values


def _is_open(axis: str, given: Collection[object]) -> bool:
    return len(given) > 1 or any(v in _KEYWORDS for v in given) or (axis == "dp" and not given)


def _after_validation(config: Tree, s: Settings) -> Values:
    """Return the values that are not as they were written."""
    model, train = s.model, s.train
    own = trees.flat({"model": vars(model), "train": vars(train), ARGS[:-1]: s.megatron.args})
    values = {k: v for k, v in own.items() if not isinstance(v, tuple | None)}
    values = _WHEN_NULL | values | _derived_sizes(s)
    values |= {"parity": shares_start(s), "train.eval_interval": train.eval_interval}
    values = {k: v for k, v in values.items() if _has_changed(trees.value_at(config, k), v)}
    if tokens := budget_tokens(s):  # as a whole number, however it was written
        values["train.tokens"] = tokens
    if s.fp8.label != s.fp8.name:
        values["fp8.name"] = s.fp8.label
    deciding = with_flags_deciding(s)
    for key, axis in _AXIS_OF.items():
        given = deciding.axis_values(axis)
        if _is_open(axis, given) or (axis == "vpp" and given == (1,) and implies_vpp(s)):
            values[key] = _mark(key)
        elif given and given[0] != trees.value_at(config, key):
            values[key] = given[0]
    if s.repeats > 1:
        values[_SEED] = _mark(_SEED)
    if trees.value_at(config, _CONNECTIONS) == "auto":
        values[_CONNECTIONS] = _mark(_CONNECTIONS)
    return values


def _derived_sizes(s: Settings) -> Values:
    model = s.model
    sizes = {
        "model.max_position_embeddings": model.positions,
        "model.ffn_hidden_size": model.ffn,
        "model.num_query_groups": model.query_groups,
        "model.kv_channels": model.head_size,
    }
    of_experts = {
        "model.moe_ffn_hidden_size": model.expert_ffn,
        "model.moe_router_topk": model.topk,
    }
    return sizes | (of_experts if model.num_experts else {})


def _has_changed(written: object, value: object) -> bool:
    """Another spelling of one value, such as 1.0 for 1, is no change: run ids hash the text."""
    is_comparable = written in (None, "auto") or isinstance(written, type(value) | int | float)
    return is_comparable and written != value


def _keys_within_others(text: str) -> Iterator[str]:
    """Yield the keys that are read inside another interpolation, as in ${sizes.${model.name}}."""
    for found in _REFERENCE.finditer(text):
        before = text[: found.start()]
        if before.count("${") > before.count("}"):
            yield found[1]


def _refuse_computing(keys: list[str], written: Tree, values: Values) -> None:
    """A mark stands only for text. Nothing can be looked up or worked out from it."""
    seen = list(keys)
    for key in seen:
        value = values.get(key)
        if _MARK.search(str(value)):
            raise UsageError(
                f"${{{key}}} is chosen for each run, so it cannot be used inside another "
                f"interpolation. {_advice(key)}"
            )
        seen += [k for k in _REFERENCE.findall(str(trees.value_at(written, key))) if k not in seen]


def _advice(key: str) -> str:
    if key == _SEED:
        return "Sweep train.seed=1,2,3 in place of repeats."
    if key == "parallel.dp":
        return "Give parallel.dp one value, or read ${gpus}."
    return f"Give {key} one value, or sweep it on the command line, as in {key}=A,B."


def _without_marks(config: Tree) -> tuple[Tree, Values]:
    """Return the config of an unsplit run, and the texts that are filled in anew for each run."""
    late: Values = {}
    marked = {name: config[name] for name in TOP_LEVEL if "<<" in str(config.get(name))}
    for key, value in trees.flat(marked).items():
        read, is_of_launch = _MARK.findall(str(value)), launch_values.has_marks(value)
        if key.startswith("workload."):
            if is_of_launch and config["workload"].get("shell"):
                raise _refusal(key, [])
            late |= {"workload": config["workload"]} if read else {}
        elif _may_differ_by_run(key, value):
            late |= {_normal(key): value} if read else {}
        elif launch_values.SWEEP_DIR in str(value):
            raise UsageError(
                f"{key} reads the sweep folder, whose name follows from the runs. Give out=DIR, "
                "and read ${out}."
            )
        elif is_of_launch or (read and (key, set(read)) != ("out", {_SEED})):
            raise _refusal(key, read)  # but in the folder's name, the first seed stands for all
    unsplit = {key: DEFAULTS.get(axis, 1) for key, axis in _AXIS_OF.items()}
    unsplit |= {_SEED: trees.value_at(config, _SEED), _CONNECTIONS: 1}
    return config | _filled(marked, unsplit), late


def _normal(key: str) -> str:
    flag = key.removeprefix(ARGS)
    return key if flag == key else ARGS + flag.lstrip("-").replace("-", "_")


def _may_differ_by_run(key: str, value: object) -> bool:
    flag = _normal(key).removeprefix(ARGS)
    is_plain = not (flag in OWNED_FLAGS or home_of(flag, value) or _READ_EARLY.search(flag))
    return key.startswith("env.") or (key.startswith(ARGS) and is_plain)


def _refusal(key: str, read: list[str]) -> UsageError:
    if read and key == "out":
        return UsageError(
            f"out is one folder for all runs, but ${{{read[0]}}} is chosen for each run. Leave "
            "it out, since each run has its own folder in there."
        )
    if read:
        return UsageError(
            f"{key} is settled before the runs are made, but ${{{read[0]}}} is chosen for each "
            f"run. {_advice(read[0])}"
        )
    if key.startswith("workload."):
        return UsageError(
            "With workload.shell=true, a run's folder, name or id could be read as code. Write "
            '{run_dir}, or set +env.NAME=${run.name} and write "$NAME".'
        )
    return UsageError(
        f"{key} cannot depend on a run's own folder, name or id, which follow from it. "
        "Megatron's other flags, env and a workload's settings can."
    )


def _filled(value: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_filled(item, values) for item in value]
    if isinstance(value, dict):
        return {key: _filled(item, values) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if whole := _MARK.fullmatch(value):
        return values[whole[1]]
    return _MARK.sub(lambda found: str(values[found[1]]), value)


def with_own_values(s: Settings, at: Layout) -> Settings:
    """Fill in one run's values. A flag that was taken out meanwhile, as `tune` does, stays out."""
    values = {key: getattr(at, axis) for key, axis in _AXIS_OF.items()}
    values |= {_SEED: s.train.seed, _CONNECTIONS: chosen_variables(s, at).get(CONNECTIONS)}
    late = _filled(s.late_values or {}, values)
    args = {flag: late.get(ARGS + flag, value) for flag, value in s.megatron.args.items()}
    section = late.get("workload")
    return replace(
        s,
        megatron=replace(s.megatron, args=args),
        env={name: late.get(f"env.{name}", value) for name, value in s.env.items()},
        workload=load_workload(section | {"name": s.workload.name}) if section else s.workload,
    )
