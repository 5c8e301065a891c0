"""Set Hydra up with the built-in config groups and the user's own folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from megasweep.sweeps.config.hydra_internals import CachingRepository
from megasweep.sweeps.config.scalars import take_warnings
from megasweep.sweeps.config.secret_guard import without_secrets
from megasweep.sweeps.config.validation import unknown_key
from megasweep.sweeps.config.yaml_text import read_yaml
from megasweep.sweeps.errors import UsageError, choices
from megasweep.sweeps.files import BUILT_IN, OWN_PRIMARY, decode_text, user_path
from megasweep.sweeps.files import PRIMARY as PRIMARY

_PACKAGE_HEADER = re.compile(r"^#\s*@package\b.*", re.MULTILINE)
_FROM_A_RESOLVER = re.compile(r"UsageError raised while resolving interpolation: (.*)")
_config_dirs: list[str] = []


def user_folders() -> list[str]:
    """Return the folders that are searched for a user's modules, besides Python's own path."""
    return list(dict.fromkeys([*_config_dirs, str(Path.cwd())]))


class UserConfigSource(FileConfigSource):
    """Reads YAML however it was saved. Hydra's own source misses a `@package` behind a BOM."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def _file(self, config_path: str) -> Path | None:
        stem = config_path.removesuffix(".yaml").removesuffix(".yml")
        stem = PRIMARY if stem == OWN_PRIMARY else stem
        candidates = (Path(self.path, stem + suffix) for suffix in (".yaml", ".yml"))
        return next((file for file in candidates if file.is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        # With --config-dir=. a folder named out would make out= a group.
        return config_path != "out" and super().is_group(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        assert file is not None
        text = decode_text(file.read_bytes())
        try:
            # Hydra's own reader stops at a comment or a `---` above the header.
            header = self._get_header_dict("\n".join(_PACKAGE_HEADER.findall(text)[:1]))
            if config_path.startswith("sweep/"):
                header["package"] = header["package"] or "_global_"
            content = read_yaml(text, _package(config_path, header["package"]))
            if not isinstance(content, dict):
                found = "a list" if isinstance(content, list) else f"only {content!r:.40}"
                raise UsageError(f"{file} holds {found}. A config file holds `key: value` lines.")
            config = OmegaConf.create(content)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise UsageError(f"{file}{line} is not valid YAML: {error.problem}.") from None
        except (yaml.YAMLError, OmegaConfBaseException, RecursionError, ValueError) as error:
            raise UsageError(f"{file} is not a valid config: {_first_line(error)}") from None
        return ConfigResult(self.provider, self.full_path(), config, header)


def _package(config_path: str, header: str | None) -> str:
    """Return the dotted key under which a file's keys go: its header's, or else its group's."""
    group = config_path.rpartition("/")[0].replace("/", ".")
    return (header or group).replace("_group_", group).removeprefix("_global_").strip(".")


def open_loader(config_dir: str | None = None) -> ConfigLoaderImpl:
    """Begin to read a user's config. Call this before `to_hydra`."""
    take_warnings()  # those of an earlier config, which may never have been planned
    return new_loader(config_dir)


def new_loader(config_dir: str | None = None) -> ConfigLoaderImpl:
    search_path = create_config_search_path("pkg://megasweep.conf")
    _config_dirs[:] = [] if config_dir is None else [str(user_path(config_dir))]
    if config_dir is not None:
        folder = user_path(config_dir)
        if not folder.is_dir():
            raise UsageError(f"--config-dir {config_dir} is not a folder.")
        _refuse_hidden_files(folder)
        SourcesRegistry.instance().register(UserConfigSource)
        search_path.prepend("command-line", f"user://{folder}", SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(search_path)
    loader.repository = CachingRepository(search_path)
    return loader


def _refuse_hidden_files(folder: Path) -> None:
    """Refuse a file that has a built-in file's name, since Hydra would silently ignore it."""
    source = UserConfigSource("command-line", str(folder))
    for ours in sorted(BUILT_IN.rglob("*.yaml")):
        theirs = source._file(str(ours.relative_to(BUILT_IN)))
        if theirs and theirs.read_bytes() != ours.read_bytes() and ours.stem != PRIMARY:
            raise UsageError(f"{theirs} has the name of a built-in option. Give it another name.")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def config_errors() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into short ones, and hide the secrets in any."""
    try:
        with _short_errors():
            yield
    except UsageError as error:
        error.args = (without_secrets(str(error)),)
        raise error from None


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if error.options:
            raise UsageError(
                f"Unknown {group} {option!r}. {choices(option, error.options)}"
            ) from None
        raise UsageError(
            f"{_first_line(error)} Is it in the folder given by --config-dir?"
        ) from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, ConfigAttributeError | ConfigKeyError) and cause.full_key:
            raise UsageError(unknown_key(cause.full_key.split("."))) from None
        if refusal := _FROM_A_RESOLVER.search(_first_line(error)):
            raise UsageError(refusal[1]) from None
        where = f"{cause.full_key}: " if getattr(cause, "full_key", None) else ""  # type: ignore[attr-defined]
        parts = dict.fromkeys(filter(None, (_first_line(error), _first_line(cause))))
        raise UsageError(where + ": ".join(parts)) from None
