"""Obey or refuse each of Hydra's own settings, since Hydra itself launches nothing here."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from hydra.core.override_parser.types import Override

from megasweep.sweeps.config import trees
from megasweep.sweeps.config.trees import Tree
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.fields import as_typed

Given = dict[str, Any]  # by key, such as hydra.sweep.dir, or by group, such as hydra/launcher

_PARAMS = "hydra.sweeper.params."
_FOLDERS = ("hydra.sweep.dir", "hydra.run.dir")  # a file often has both, and every run is a sweep
_VARIABLES = "hydra.job.env_set."
_NAME = "hydra.job.name"
# These are obeyed below, or by Hydra as it composes. Runs inherit what `env_copy` would copy.
_OBEYED = re.compile(
    r"hydra\.(sweep\.dir|run\.dir|mode|searchpath|job\.(name|env_copy)|sweeper\.params(\..+)?"
    r"|job\.(env_set|config)\..+)"
)
_HELP = re.compile(r"hydra[./](hydra_)?help\b")
# With these values, a setting asks for what megasweep does anyway.
_AS_IT_IS: dict[str, tuple[object, ...]] = {
    "hydra/launcher": ("basic",),
    "hydra/sweeper": ("basic", "megasweep"),
    "hydra/output": ("default",),
    "hydra/env": ("default",),
    "hydra/hydra_logging": ("default", "none", "disabled"),
    "hydra/job_logging": ("default", "none", "disabled"),
    "hydra.job.chdir": (False,),
    "hydra.verbose": (False,),
}
_LOGS = "Each run's output goes to its own train.log, which `megasweep logs DIR RUN` prints."
_INSTEAD = {
    r"sweeper\.max_batch_size": "launcher.max_parallel=N limits the runs at once.",
    r"sweeper": "Lists, range() and glob() sweep a grid, and `megasweep tune` searches.",
    r"sweep\.subdir": "Each run's folder is runs/ID under out=DIR. ${run.dir} names it in a flag.",
    r"job\.chdir": "Runs start in the current folder. ${run.dir} names each one's own in a flag.",
    r"output_subdir": "Every run's settings are in sweep.json, under out=DIR.",
    r"output\b": "out=DIR chooses the sweep folder.",
    r"env\b": "+env.NAME=VALUE sets a variable.",
    r"callbacks": "To act before or after a sweep, call megasweep.run() from Python.",
    r"verbose|\w+_logging": f"{_LOGS} +megatron.args.logging_level=10 makes Megatron say more.",
    r"runtime|overrides|job\.(id|num|override_dirname|config_name)": "Hydra fills it in.",
}
# What the settings of Hydra's launcher plugins are called under `launcher.`.
_LAUNCHER_KEYS = {
    **{key: key for key in ("partition", "account", "qos", "constraint", "exclude", "setup")},
    **{key: key for key in ("timeout_min", "gpus_per_node", "cpus_per_gpu")},
    "array_parallelism": "max_parallel",
    "n_jobs": "max_parallel",
    "max_num_timeout": "max_requeues",
    "srun_args": "srun",
    "mem_gb": "sbatch.mem",
    **{key: f"sbatch.{key}" for key in ("comment", "mem_per_gpu", "mem_per_cpu", "nodelist")},
}


def own_key(key: str) -> str:
    """Return the key of megasweep's that one of Hydra's stands for, or else the key itself."""
    if key.startswith(_VARIABLES):
        return f"env.{key.removeprefix(_VARIABLES)}"
    return "out" if key in _FOLDERS else key


def given_in_files(section: object, choices: Mapping[str, str | None]) -> Given:
    """Return what the files' `hydra:` and their defaults lists ask for."""
    groups = {group: option for group, option in choices.items() if group.startswith("hydra/")}
    found = groups | trees.flat({"hydra": section})
    return {k: v for k, v in found.items() if not (_asks_nothing(k, v) or _HELP.match(k))}


def _asks_nothing(key: str, value: object) -> bool:
    return value is None or value in _AS_IT_IS.get(key, ())


def given_in(overrides: Iterable[Override]) -> Given:
    """Return the values that overrides give to Hydra's keys and groups. Deleting one gives None."""
    given = (o for o in overrides if o.is_hydra_override())
    return trees.flat({o.key_or_group: None if o.is_delete() else o.value() for o in given})


def require_obeyed(settings: Mapping[str, Any]) -> None:
    """Refuse the settings that would have no effect, and name what to use instead."""
    for key, value in settings.items():
        if _asks_nothing(key, value) or _OBEYED.fullmatch(key) or _HELP.match(key):
            continue
        name = key[len("hydra.") :]
        if name.startswith("launcher"):
            raise UsageError(_launcher_refusal(key, settings))
        instead = (text for pattern, text in _INSTEAD.items() if re.match(pattern, name))
        shown = f"{key}={value}" if "/" in key else key
        raise UsageError(
            f"{shown} would have no effect in megasweep. "
            + next(instead, "Of Hydra's keys, use sweep.dir, sweeper.params or job.env_set.")
        )


def require_swept(params: Mapping[str, Any], in_files: Given, typed: Given) -> None:
    """Refuse axes that Hydra has not read, since it reads them before it chooses swept options."""
    if any(key.startswith("hydra.sweeper.params") for key in typed):
        return
    read = trees.flat(params, _PARAMS)
    if lost := [k for k, v in in_files.items() if k.startswith(_PARAMS) and read.get(k) != v]:
        raise UsageError(
            f"{lost[0]} is in the file of a swept option, where it would have no effect. Move the "
            "files to sweep/, since each option of sweep=A,B brings its own axes."
        )


def _launcher_refusal(key: str, settings: Mapping[str, Any]) -> str:
    plugin = settings.get("hydra/launcher")
    is_local = bool(re.search("local|joblib", str(plugin))) or "hydra.launcher.n_jobs" in settings
    words = [f"launcher={'local' if is_local else 'slurm'}"]
    for given, value in settings.items():
        name = given.removeprefix("hydra.launcher.")
        own = _LAUNCHER_KEYS.get(name) or name.replace("additional_parameters.", "sbatch.")
        if value is not None and (name in _LAUNCHER_KEYS or own != name):
            words.append(f"launcher.{own}={_as_override(value)}{'G' * (name == 'mem_gb')}")
    return (
        f"{key} is for Hydra's launchers, and megasweep has its own. Use: {' '.join(words)}\n"
        "gpus=N sizes each job. `megasweep run --cfg job -p launcher` lists the other settings."
    )


def _as_override(value: object) -> str:
    return f"[{','.join(map(repr, value))}]" if isinstance(value, list) else as_typed(value)


def obeyed(
    tree: Tree,
    in_files: Mapping[str, Any],
    typed: Mapping[str, Any],
    overridden: Collection[str],
    is_sweep: bool,
) -> Tree:
    """Turn Hydra's settings into megasweep's. `overridden` has the other keys that were typed."""
    settings = {**in_files, **typed}
    require_obeyed(settings)
    if folders := {key: settings[key] for key in _FOLDERS if settings.get(key) is not None}:
        tree = _with_folder(tree, folders, [key for key in folders if key in typed], overridden)
    for key, value in settings.items():
        if key.startswith(_VARIABLES) and value is not None:
            tree = _with_value(tree, key, value, key in typed, overridden)
    if str(settings.get("hydra.mode")).upper().rpartition(".")[2] == "RUN" and is_sweep:
        raise UsageError("hydra.mode=RUN does not sweep. Leave it out, or give each key one value.")
    if (name := settings.get(_NAME)) is not None:
        is_read = any("hydra:job.name" in text for text in trees.interpolations(tree))
        if not is_read or "${" in str(name):
            raise UsageError(
                f"{_NAME} is only a fixed text for ${{hydra:job.name}} to read. out=DIR names "
                "the sweep, and each run is named after its layout and what is swept."
            )
    return tree


def _with_folder(tree: Tree, given: Given, typed: list[str], overridden: Collection[str]) -> Tree:
    if len({str(given[key]) for key in typed}) > 1:
        raise UsageError(f"{' and '.join(typed)} both name the sweep folder. Give one, or out=DIR.")
    # Within Hydra's own section, its keys are read without the resolver.
    texts = {key: str(text).replace("${hydra.", "${hydra:") for key, text in given.items()}
    for key, text in texts.items():
        if (reader := f"${{{key.replace('.', ':', 1)}}}") in str(tree.get("out")):
            return tree | {"out": tree["out"].replace(reader, text)}
    key = (typed or [*given])[0]
    for other, text in texts.items():  # as in `sweep: {dir: ${hydra.run.dir}}`
        texts[key] = texts[key].replace(f"${{{other.replace('.', ':', 1)}}}", text)
    if texts[key] == "${out}":
        return tree
    return _with_value(tree, key, texts[key], bool(typed), overridden)


def _with_value(
    tree: Tree, hydras: str, value: Any, is_typed: bool, overridden: Collection[str]
) -> Tree:
    """Set megasweep's key. If both are given, the command line wins over a file."""
    own = own_key(hydras)
    old, own_is_typed = trees.value_at(tree, own), own in overridden
    if old not in (None, "auto", value) and is_typed == own_is_typed:
        raise UsageError(f"{hydras} and {own} are the same setting, and differ. Give only {own}.")
    return tree if own_is_typed and not is_typed else trees.with_values(tree, {own: value})
