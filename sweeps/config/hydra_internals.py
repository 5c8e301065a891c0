"""Composition's use of Hydra's private parts: its defaults lists, and single overrides.

These parts are stable within Hydra 1.3. tests/sweeps/config/test_compose.py compares the results
with those of Hydra's public interface.
"""

import functools
import pickle
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.default_element import GroupDefault, ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, ValueType
from hydra.plugins.completion_plugin import DefaultCompletionPlugin
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from megasweep.sweeps.config import trees
from megasweep.sweeps.config.hydra_settings import Given, given_in_files
from megasweep.sweeps.config.trees import Tree

Loader = ConfigLoaderImpl
App = Hydra
Choices = dict[str, str | None]  # the option that is chosen in each config group

PACKAGED_SOURCES = ("pkg://hydra.conf", "pkg://megasweep.conf")
_OF_HYDRA = re.compile(r"hydra/(config$|.+/)")  # its schema, and the options of its own groups

value_text = Override._get_value_element_as_str
hydra_parser = get_args_parser
overrides_dirname = get_overrides_dirname


def completions(loader: Loader, config_name: str, lines: list[str], word: str) -> list[str]:
    """Return what may be meant by a partly typed override, after these others."""
    plugin = DefaultCompletionPlugin(loader)
    key, path = plugin._get_filename(word)
    if key and path:
        return [key + file for file in plugin.complete_files(path)]
    found, is_group = plugin._query_config_groups(word, config_name, lines)
    if not is_group:
        config = loader.load_configuration(config_name, lines, RunMode.RUN)
        bare = word.lstrip("+~")
        found += [word.removesuffix(bare) + one for one in plugin._get_matches(config, bare)]
    return sorted(set(found))


def with_value(override: Override, value: Any) -> Override:
    """Return a sweep override as a plain override with one of its values."""
    line = f"{override.get_key_element()}={value_text(value)}"
    return replace(override, value_type=ValueType.ELEMENT, _value=value, input_line=line)


def overridden(tree: Tree, override: Override) -> Tree:
    """Apply an override that is not a group's. Hydra does it unless it just sets a value."""
    if (result := trees.assigned(tree, override.key_or_group.split("."), override)) is not None:
        return result
    config = OmegaConf.create(tree)
    OmegaConf.set_struct(config, True)
    ConfigLoaderImpl._apply_overrides_to_config([override], config)
    return trees.plain(config)


class _NoSchemas:
    """Hydra would hold config.yaml to any class that the caller has stored as `config`."""

    def load_config(self, config_path: str) -> ConfigResult:
        raise ConfigLoadError(config_path)


class CachingRepository(ConfigRepository):
    """Parses Hydra's files and the built-in ones once in a process, and a user's every time."""

    _parsed: ClassVar[dict[tuple[str, str], bytes]] = {}  # pickled, since Hydra changes its copy

    def get_schema_source(self) -> Any:
        return _NoSchemas()

    def load_config(self, config_path: str) -> ConfigResult | None:
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or source.full_path() not in PACKAGED_SOURCES:
            return super().load_config(config_path)
        if (key := (source.full_path(), config_path)) not in self._parsed:
            self._parsed[key] = pickle.dumps(super().load_config(config_path))
        return cast(ConfigResult, pickle.loads(self._parsed[key]))


class Merged(NamedTuple):
    tree: Tree  # without Hydra's section
    choices: Choices
    hydra: Given


class ConfigGroups:
    """Merges the files of the chosen group options, and reads each file only once.

    Hydra takes 30 ms to work out a defaults list. An option whose file has no `defaults:` of its
    own changes only its own entry, so such options share one list, in which that entry is swapped.
    """

    def __init__(self, loader: Loader, config_name: str, lines: Sequence[str]) -> None:
        self._loader, self._config_name = loader, config_name
        _, self._repo = loader._parse_overrides_and_create_caching_repo(config_name, list(lines))
        for lookup in ("group_exists", "config_exists"):  # Hydra asks the disk every time
            setattr(self._repo, lookup, functools.cache(getattr(self._repo, lookup)))
        self._first_options: dict[str, Override] = {}
        self._lists: dict[tuple[str | None, ...], DefaultsList] = {}
        self._files: dict[tuple[str | None, str | None], Tree] = {}
        self._merged: dict[tuple[str | None, ...], Merged] = {}
        # For each option merged so far, its keys that the primary config then sets again.
        self.overruled: dict[str, list[str]] = {}

    def selects_option(self, override: Override) -> bool:
        is_group = self._repo.group_exists(override.key_or_group)
        return is_group and not isinstance(override.value(), dict)

    def merged(self, options: list[Override]) -> Merged:
        key = tuple(option.input_line for option in options)
        if key not in self._merged:
            defaults, choices = self._defaults(options)
            for option in options:
                if option.input_line not in self.overruled:
                    self.overruled[str(option.input_line)] = self._overruled(option, defaults)
            files = (self._file(d) for d in defaults if not _OF_HYDRA.match(str(d.config_path)))
            tree: Tree = functools.reduce(trees.merged, files, {})
            hydra = given_in_files(tree.pop("hydra", None), choices | self._sweeper_in(defaults))
            self._merged[key] = Merged(tree, choices, hydra)
        return self._merged[key]

    def _sweeper_in(self, defaults: list[ResultDefault]) -> Choices:
        """Return the sweeper that an option's file asks for. The primary config's would hide it."""
        files = filter(None, (self._repo.load_config(str(d.config_path)) for d in defaults))
        asked = [
            str(entry.value)
            for file in files
            for entry in file.defaults_list or ()
            if isinstance(entry, GroupDefault) and entry.group == "/hydra/sweeper"
        ]
        return {"hydra/sweeper": asked[-1]} if asked else {}

    def _overruled(self, option: Override, defaults: list[ResultDefault]) -> list[str]:
        chosen: Tree = {}
        for default in defaults:
            if default.primary:
                keys = trees.changed_keys(chosen, self._file(default))
                return [key for key in keys if not key.startswith("hydra.")]
            if default.override_key == option.key_or_group:
                chosen = self._file(default)
        return []

    def _defaults(self, options: list[Override]) -> tuple[list[ResultDefault], Choices]:
        firsts = [self._first_plain_option(option) for option in options]
        shared = self._list(firsts)
        if self._some_default_is_interpolated():
            firsts, shared = options, self._list(options)
        defaults, choices = list(shared.defaults), dict(shared.overrides.known_choices)
        for position, option in enumerate(options):
            if option.input_line != firsts[position].input_line:
                swapped = self._list([*firsts[:position], option, *firsts[position + 1 :]])
                group = option.key_or_group
                defaults = [
                    theirs if theirs.override_key == group else ours
                    for ours, theirs in zip(defaults, swapped.defaults, strict=True)
                ]
                choices[group] = swapped.overrides.known_choices.get(group)
        return defaults, choices

    def _first_plain_option(self, option: Override) -> Override:
        """Return the group's first option without `defaults:`, if this one has none either."""
        group, name = option.key_or_group, option.value()
        if option.get_key_element() == group and isinstance(name, str):
            file = self._repo.load_config(f"{group}/{name}")
            if file is not None and not file.defaults_list:
                return self._first_options.setdefault(group, option)
        return option

    def _some_default_is_interpolated(self) -> bool:
        """With `- train: ${model}`, one group's option decides another's."""
        files = filter(None, self._repo.cache.values())
        return any(
            "${" in str(getattr(d, "value", None) or getattr(d, "path", ""))
            for file in files
            for d in file.defaults_list or ()
        )

    def _list(self, options: list[Override]) -> DefaultsList:
        key = tuple(option.input_line for option in options)
        if key not in self._lists:
            self._lists[key] = create_defaults_list(
                self._repo, self._config_name, options, prepend_hydra=True, skip_missing=False
            )
        return self._lists[key]

    def _file(self, default: ResultDefault) -> Tree:
        key = default.config_path, default.package
        if key not in self._files:
            config = self._loader._load_single_config(default, self._repo).config
            assert isinstance(config, DictConfig)
            self._files[key] = trees.plain(config)
        return self._files[key]
