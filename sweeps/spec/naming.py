"""Name runs by their layout and precision, and then by whatever else varies in the sweep."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from megasweep.sweeps.errors import UsageError, choices
from megasweep.sweeps.spec.budget import BUDGET_FIELDS, has_budget
from megasweep.sweeps.spec.fields import SUFFIXES
from megasweep.sweeps.spec.flag_effects import ARGS
from megasweep.sweeps.spec.layout import AXES, AXIS_TYPES, MESH_AXES, OPTIONAL_SIZES, config_key
from megasweep.sweeps.spec.model import VARIANT_FIELDS, Model
from megasweep.sweeps.spec.records import Rejected, Run

_LONGEST_VALUE = 24
_MOST_CHOICES = 12
_MODULE_SETS = {config_key(name) for name, axis in AXES.items() if axis.modules}
_SWITCHES = [axis for axis in MESH_AXES if AXIS_TYPES[axis] is bool]
_FOLLOWERS = {
    f"train.{name}": {prefix + flag for flag in flags for prefix in ("train.", ARGS)}
    for name, flags in BUDGET_FIELDS.items()
}
_MICRO_BATCH = "train.micro_batch_size"
_SWITCHED_OFF = {f"model.{name}": getattr(Model, name) for name in VARIANT_FIELDS}


def layout_name(axes: Mapping[str, Any]) -> str:
    name = f"dp{axes['dp'] or '?'}_tp{axes['tp'] or '?'}_pp{axes['pp'] or '?'}"
    switches = [axis for axis in _SWITCHES if axes.get(axis)]
    sizes = [f"{axis}{axes[axis]}" for axis in OPTIONAL_SIZES if (axes.get(axis) or 1) > 1]
    return "_".join([name, *switches, *sizes])


def recipe_name(fp8_format: str, recipe: str) -> str:
    """Return the option of `fp8=` for Megatron's --fp8-format and --fp8-recipe."""
    return {"delayed": fp8_format, "tensorwise": "current"}.get(recipe, recipe)


def variant_name(dtype: object, impl: object, fp8: object, emulated: object) -> str:
    recipe = "" if fp8 in (None, "none") else f"_fp8-{fp8}" + ("-emulated" if emulated else "")
    return ("_".join(map(str, filter(None, (dtype, impl)))) + recipe).lstrip("_")


def rejected_name(point: Rejected) -> str:
    layout = layout_name(vars(point))
    name = f"{point.model}_{layout}_{variant_name(point.dtype, point.impl, point.fp8, False)}"
    return f"{name.rstrip('_')} {point.varied}".rstrip()


def find_by_name(ids_and_names: Sequence[tuple[str, str]], given: str) -> int:
    """Return the position of the run with this name, or whose id or name starts with it."""
    matches = [n for n, (_, name) in enumerate(ids_and_names) if name == given]
    matches = matches or [
        n for n, both in enumerate(ids_and_names) if any(text.startswith(given) for text in both)
    ]
    if len(matches) == 1:
        return matches[0]
    problem = f"{len(matches)} runs start with" if matches else "No run is called"
    names = [ids_and_names[n][1] for n in (matches or range(len(ids_and_names)))[:_MOST_CHOICES]]
    raise UsageError(f"{problem} {given!r}. {choices(given, names)}")


def varying_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]


def named(runs: Sequence[Run], taken: Iterable[Run] = ()) -> list[Run]:
    """Give `runs` names that differ from each other's and from those of `taken`."""
    taken = list(taken)
    stems = [_stem(run) for run in (*taken, *runs)]
    by_stem: dict[str, list[Run]] = {}
    for stem, run in zip(stems, (*taken, *runs), strict=True):
        by_stem.setdefault(stem, []).append(run)
    suffix_keys = {stem: _distinguishing_keys(own) for stem, own in by_stem.items() if len(own) > 1}
    swept = _swept_trainings([*taken, *runs])
    for stem, own in by_stem.items():
        if keys := swept.get(own[0].model):
            suffix_keys[stem] = _with_training(own, [*keys, *suffix_keys.get(stem, ())])
    names = [
        _name(stem, run, suffix_keys[stem]) if stem in suffix_keys else stem
        for stem, run in zip(stems[len(taken) :], runs, strict=True)
    ]
    uses = Counter([*names, *(run.name for run in taken)])
    return [
        run.updated(name=name if uses[name] == 1 else f"{name}_{run.id[:6]}")
        for run, name in zip(runs, names, strict=True)
    ]


def _stem(run: Run) -> str:
    variant = variant_name(run.dtype, run.impl, run.fp8, run.emulated_recipe)
    return f"{_safe(run.model)}_{layout_name(vars(run))}_{_safe(variant)}".rstrip("_")


def _distinguishing_keys(runs: list[Run]) -> list[str]:
    """Return the keys that tell these runs apart. A preset stands for all that it changes."""
    by_preset: dict[object, list[dict[str, Any]]] = {}
    for details in map(_details, runs):
        by_preset.setdefault(details.get("preset"), []).append(details)
    keys = dict.fromkeys(key for own in by_preset.values() for key in varying_keys(own))
    return [*keys, *["preset"] * (len(by_preset) > 1)]


def _swept_trainings(runs: list[Run]) -> dict[str, list[str]]:
    """Return what varies in each model's runs that have a budget, apart from how they are split.

    A ladder gives each batch and budget its own layout, which must not stand in for them in a name.
    """
    by_model: dict[str, list[Run]] = {}
    for run in runs:
        if has_budget(run.settings):
            by_model.setdefault(run.model, []).append(run)
    return {
        model: [
            key
            for key in _distinguishing_keys(own)
            if key.startswith(("model.", "train.", "data.", ARGS)) and key != _MICRO_BATCH
        ]
        for model, own in by_model.items()
    }


def _with_training(runs: list[Run], keys: list[str]) -> list[str]:
    """Leave the micro-batch out where it only follows from the rest."""
    without = [key for key in dict.fromkeys(keys) if key != _MICRO_BATCH]
    is_enough = len({_name("", run, without) for run in runs}) == len(runs)
    return without if is_enough else list(dict.fromkeys(keys))


def _details(run: Run) -> dict[str, Any]:
    details = {"hardware": run.hardware, **run.settings}
    for budget, followers in _FOLLOWERS.items():
        if budget in details:  # a name says what was chosen, and not what follows from it
            details = {key: value for key, value in details.items() if key not in followers}
            details[budget] = _round_number(details[budget])
    return details


def _round_number(value: float) -> str:
    """Write a budget as it is typed, as in 20 or 300B, without rounding it."""
    letter, unit = next(((k, n) for k, n in reversed(SUFFIXES.items()) if not value % n), ("", 0))
    return f"{int(value) // unit}{letter}" if unit else str(value)


def _name(stem: str, run: Run, keys: list[str]) -> str:
    details = _details(run)
    parts = [stem]
    for key in keys:
        if (value := details.get(key, _SWITCHED_OFF.get(key))) is not None:
            word, is_switch = key.rpartition(".")[2], value is True and key.startswith("parallel.")
            text = value if key in _MODULE_SETS else _short(value)  # sets often begin alike
            parts.append(word if is_switch else f"{word}-{text}")
    return _safe("_".join(parts))


def _short(value: object) -> str:
    if isinstance(value, list):
        return "-".join(map(_short, value))[:_LONGEST_VALUE]
    return PurePath(str(value)).name[:_LONGEST_VALUE]


@functools.lru_cache(maxsize=256)
def _safe(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text)
