"""Compose every point of a Hydra sweep, without a full composition for each.

Hydra still parses the overrides, reads the files and works out the defaults lists. The rest,
which is nearly all of the cost, is done on plain dicts.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig

from megasweep.sweeps.config import hydra_settings, trees
from megasweep.sweeps.config.config_files import PRIMARY, new_loader
from megasweep.sweeps.config.hydra_internals import (
    PACKAGED_SOURCES,
    Choices,
    ConfigGroups,
    Loader,
    Merged,
    overridden,
    value_text,
    with_value,
)
from megasweep.sweeps.config.hydra_state import own_hydra
from megasweep.sweeps.config.hydra_values import DIRNAME, HydraValues, register_now
from megasweep.sweeps.config.overrides import quoted, to_hydra
from megasweep.sweeps.config.scalars import take_warnings
from megasweep.sweeps.config.secret_guard import SecretGuard
from megasweep.sweeps.config.trees import Tree
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.fields import as_typed
from megasweep.sweeps.spec.flag_effects import ARGS
from megasweep.sweeps.spec.schedule import AutomaticBatch

# An override that sets Hydra's own section, chooses a file that does, or may read it.
_INVOLVES_HYDRA = re.compile(r"^[+~]*(hydra|sweep)\b|\$\{")
_STORED_BY_HYDRA = {"hydra", "_dummy_empty_config_.yaml"}  # the ConfigStore's own entries
_LIST_VALUED = (
    *("parallel.sizes", "data.path", "launcher.devices", "train.split"),
    *("model.moe_layer_freq", ARGS),
)


@dataclass(frozen=True)
class Point:
    written: Tree  # with its interpolations
    choices: Choices  # the option taken in each group
    interpolated: set[str]  # names that interpolations mention
    overridden: Sequence[str]  # the keys of its overrides
    swept: dict[str, Any]  # the value that it takes from each list
    resolve: Callable[[Tree], Tree]
    with_batch: Callable[[Tree], Tree]

    @functools.cached_property
    def config(self) -> Tree:
        """The config as Hydra would resolve it."""
        return self.with_batch(self.resolve(self.written))

    def resolved(self, values: dict[str, Any]) -> Tree:
        """Resolve as if some keys had these values. The keys themselves keep their own."""
        if not values:
            return self.config
        own = {key: trees.value_at(self.written, key) for key in values}
        plain = {key: value for key, value in values.items() if "${" not in str(own[key])}
        config = self.resolve(trees.with_values(self.written, values))
        if len(plain) < len(values):
            others = self.resolve(trees.with_values(self.written, plain))
            own |= {key: trees.value_at(others, key) for key in values.keys() - plain}
        restored = trees.with_values(config, own)
        return self.with_batch({name: restored[name] for name in self.written})


class Grid:
    """The product of one set of overrides with the `hydra.sweeper.params` of its config."""

    @own_hydra()
    def __init__(
        self, loader: Loader, config_name: str, lines: Sequence[str], now: datetime | None = None
    ) -> None:
        self._resolver, self._guard = trees.Resolver(), SecretGuard()
        self._now = now or datetime.now()
        self._compose_with_hydra = functools.cache(
            lambda: loader.load_configuration(config_name, list(lines), RunMode.MULTIRUN)
        )
        of_hydra = [line for line in lines if line.lstrip("+~").startswith("hydra")]
        self._typed_for_hydra = hydra_settings.given_in(_parsed(loader, of_hydra))
        hydra_settings.require_obeyed(self._typed_for_hydra)
        self._as_typed = overrides = parse(loader, lines)
        self._params: Tree = {}
        if _is_plain(loader, config_name, lines):
            self._groups = _built_in_groups()
            self._unswept = self._composed([o for o in overrides if not o.is_sweep_override()]).tree
            limit = self._unswept.get("max_points")
        else:
            self._groups = ConfigGroups(loader, config_name, lines)
            master = self._master(loader)
            self._unswept, limit = trees.plain(master) | {"hydra": None}, master.get("max_points")
            self._params = params = trees.plain(master.hydra.sweeper).get("params") or {}
            overrides = parse(loader, [*itertools.starmap(_param_line, params.items()), *lines])
        self._swept = {o.key_or_group for o in overrides if o.is_sweep_override()}
        if "max_points" not in self._unswept:
            raise UsageError(
                f"{config_name} lacks megasweep's settings. "
                "Start it with `defaults: [config, _self_]`."
            )
        if not isinstance(limit, int | float) or not 1 <= limit < 2**62:
            raise UsageError(f"max_points={limit} is not valid: it should be a positive integer.")
        self.limit = int(limit)
        self.overrides = overrides
        self._keys = [override.key_or_group for override in overrides]

    @functools.cached_property
    def _axes(self) -> list[list[Override]]:
        return [elements(override, at_most=self.limit + 1) for override in self.overrides]

    @property
    def size(self) -> int:
        """The number of points, or some number above the limit."""
        return math.prod(map(len, self._axes))

    def points(self) -> Iterator[Point]:
        return map(self.point, itertools.product(*self._axes))

    def sample(self, matters: Callable[[str], bool]) -> tuple[Iterator[Point], int]:
        """Return the points over the keys that matter, and how many points each stands for."""
        values = [override.value() for axis in self._axes for override in axis]
        interpolated = trees.mentioned_names([self._unswept, values])

        def is_kept(override: Override) -> bool:
            key = override.key_or_group
            is_read = key.rpartition(".")[2] in interpolated
            return is_read or matters(key) or self._groups.selects_option(override)

        axes = [axis if is_kept(axis[0]) else axis[:1] for axis in self._axes]
        return map(self.point, itertools.product(*axes)), self.size // math.prod(map(len, axes))

    def warnings(self) -> list[str]:
        """Name the words that may be misread, and the options that the primary config overruled."""
        given = set(self._keys)
        return take_warnings() + [
            f"{option} does not decide {', '.join(keys)}, which the config file sets itself. "
            "Override each by its key, or delete it from the file."
            for option, overruled in self._groups.overruled.items()
            if (keys := [key for key in overruled if key not in given])
        ]

    def _master(self, loader: Loader) -> DictConfig:
        """Compose with Hydra. If a file is written for one of its plugins, say what to use."""
        try:
            return self._compose_with_hydra()
        except HydraException as error:
            missing = error.missing_cfg_file if isinstance(error, MissingConfigException) else None
            group, _, option = (missing or "").rpartition("/")
            given = {group: option} if group.startswith("hydra/") else {}
            options = [elements(o, 1)[0] for o in self._as_typed if self._groups.selects_option(o)]
            plain = _parsed(loader, ["hydra/launcher=basic", "hydra/sweeper=basic"])
            with contextlib.suppress(HydraException):
                given |= self._groups.merged([*options, *plain]).hydra
            hydra_settings.require_obeyed(given)
            raise

    @own_hydra()
    def point(self, overrides: Sequence[Override]) -> Point:
        """Compose the point that has one plain override for each of the grid's."""
        tree, choices, in_files = self._composed(overrides)
        if in_files or self._typed_for_hydra:
            typed = self._typed_for_hydra
            hydra_settings.require_swept(self._params, in_files, typed)
            tree = hydra_settings.obeyed(tree, in_files, typed, self._keys, bool(self._swept))
        names = trees.mentioned_names(tree)
        resolve = functools.partial(self._resolved, overrides, choices, names)
        swept = {o.key_or_group: o.value() for o in overrides if o.key_or_group in self._swept}
        return Point(tree, choices, names, self._keys, swept, resolve, self._with_batch)

    def _resolved(
        self, overrides: Sequence[Override], choices: Choices, names: set[str], written: Tree
    ) -> Tree:
        tree = written
        if names:
            with own_hydra():
                register_now(self._now)
                if "hydra" in names:
                    hydra = self._compose_with_hydra().hydra
                    HydraValues(hydra, choices, self._as_typed, overrides).register()
                reads_overrides = DIRNAME.rpartition(".")[2] in names
                lines = [override.input_line for override in overrides] if reads_overrides else None
                tree = self._resolver.resolved(written, (choices, lines))
        self._guard.check(written, tree, names)
        return tree

    def _composed(self, overrides: Sequence[Override]) -> Merged:
        is_option = [self._groups.selects_option(override) for override in overrides]
        tree, choices, hydra = self._groups.merged(list(itertools.compress(overrides, is_option)))
        for override, is_merged in zip(overrides, is_option, strict=True):
            if not is_merged:
                tree = overridden(tree, override)
        return Merged(tree, choices, hydra)

    def _with_batch(self, tree: Tree) -> Tree:
        """All of `gpus` share one automatic global batch, so that their runs can be compared."""
        train = tree.get("train")
        if not isinstance(train, dict) or train.get("global_batch_size") != "auto":
            return tree
        swept = [e.value() for o in self.overrides if o.key_or_group == "gpus" for e in elements(o)]
        most = max(map(int, re.findall(r"[1-9]\d*", str([tree.get("gpus"), swept]))), default=1)
        return tree | {"train": train | {"global_batch_size": AutomaticBatch.covering(most)}}


def _is_plain(loader: Loader, config_name: str, lines: Sequence[str]) -> bool:
    """Whether only built-in files take part, and nothing needs Hydra's own composition."""
    sources = [source.full_path() for source in loader.get_sources()]
    is_built_in = sources == [*PACKAGED_SOURCES, "structured://"] and config_name == PRIMARY
    has_stored_configs = not set(ConfigStore.instance().list("")) <= _STORED_BY_HYDRA
    return is_built_in and not has_stored_configs and not any(map(_INVOLVES_HYDRA.search, lines))


@functools.cache
def _built_in_groups() -> ConfigGroups:
    """Share the merged built-in files between all plans that use none of a user's files."""
    return ConfigGroups(new_loader(), PRIMARY, [])


def _param_line(key: str, value: Any) -> str:
    """Among the params, YAML's `fp8: [none, hybrid]` can only mean the sweep `none,hybrid`."""
    if re.match(r"[+~]*hydra[./]", key):
        raise UsageError(f"{key} cannot be swept. Take it out of hydra.sweeper.params.")
    if isinstance(value, list) and value and key.lstrip("+").startswith("env."):
        texts = ("null" if item is None else quoted(as_typed(item)) for item in value)
        value = f"choice({','.join(texts)})"
    elif isinstance(value, list) and not key.lstrip("+").startswith(_LIST_VALUED):
        value = ",".join(map(value_text, value))
    return to_hydra(f"{key}={value if isinstance(value, str) else value_text(value)}")


def parse(loader: Loader, lines: Sequence[str]) -> list[Override]:
    """Parse all overrides but Hydra's own. As in Hydra's sweeper, the last one for a key counts."""
    parsed = _parsed(loader, lines)
    return list({o.get_key_element(): o for o in parsed if not o.is_hydra_override()}.values())


def _parsed(loader: Loader, lines: Sequence[str]) -> list[Override]:
    return OverridesParser.create(loader).parse_overrides(list(lines))


def elements(override: Override, at_most: int | None = None) -> list[Override]:
    """Return one plain override for each value of a sweep."""
    if not override.is_sweep_override():
        return [override]
    if not override.is_discrete_sweep():
        raise UsageError(
            f"{override.input_line} is continuous. `megasweep tune` searches it for the lowest "
            "loss; for a grid, list values or use range()."
        )
    values = list(itertools.islice(override.sweep_iterator(), at_most))
    if not values:
        raise UsageError(f"{override.input_line} has no values, so the sweep is empty.")
    return [with_value(override, value) for value in values]


def first_point(loader: Loader, lines: Sequence[str]) -> list[str]:
    """Give each swept key its first value, for the parts of Hydra that take one config."""

    def first(override: Override) -> Override:
        if isinstance(sweep := override.value(), IntervalSweep):
            return with_value(override, sweep.start)
        return elements(override, 1)[0]

    swept = {o.input_line: str(first(o).input_line) for o in parse(loader, lines)}
    return [swept.get(line, line) for line in lines]


@own_hydra()
def grids(loader: Loader, config_name: str, lines: Sequence[str]) -> list[Grid]:
    """Return one grid for each option of `sweep=`, since each brings axes of its own."""
    others = [line for line in lines if not line.startswith("sweep=")]
    chosen = parse(loader, [line for line in lines if line.startswith("sweep=")])
    if not chosen:
        return [Grid(loader, config_name, lines)]
    now = datetime.now()  # ${now:...} is one moment for all of them
    options = (str(option.input_line) for option in elements(chosen[0]))
    return [Grid(loader, config_name, [option, *others], now) for option in options]
