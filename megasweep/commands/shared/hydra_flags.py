"""Hydra's flags that show the config and launch nothing: --cfg, --info and `run --help`."""

import argparse
import contextlib
import io
import os
from typing import Any

from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from megasweep.api.request import Request
from megasweep.sweeps.config import trees
from megasweep.sweeps.config.compose import Point, first_point, grids
from megasweep.sweeps.config.config_files import config_errors, open_loader
from megasweep.sweeps.config.hydra_internals import App, Loader
from megasweep.sweeps.config.hydra_state import own_hydra
from megasweep.sweeps.config.overrides import to_hydra
from megasweep.sweeps.config.secret_guard import without_secret_variables
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.points import config_of
from megasweep.sweeps.secrets import hide, typed_secrets
from megasweep.sweeps.spec.fields import as_typed


class _App(App):
    """Shows each interpolation as the runs read it, where Hydra would show `auto` or None."""

    as_read: trees.Tree | None = None

    def compose_config(self, *arguments: Any, **keywords: Any) -> DictConfig:
        config = super().compose_config(*arguments, **keywords)
        for key, value in trees.flat(trees.plain(config)).items() if self.as_read else ():
            if any(trees.interpolations(value)) and not key.startswith("hydra."):
                read = _escaped(trees.value_at(self.as_read or {}, key))
                OmegaConf.update(config, key, None, merge=False)
                OmegaConf.update(config, key, read, merge=False)
        return config


def _as_read(point: Point) -> trees.Tree | None:
    """Return None for a config that is not valid, which Hydra can still show."""
    try:
        return config_of(point)
    except UsageError:
        if point.interpolated & {"run", "hydra"}:  # only a valid one has these
            raise
        return None


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value.replace("${", "\\${") if isinstance(value, str) else value


def show(request: Request, parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Print what Hydra would, without secrets. A swept key takes its first value."""
    loader, name = open_loader(request.config_dir), request.config_name
    typed = [to_hydra(line) for line in request.overrides]
    with config_errors(), own_hydra():
        args.overrides = lines = first_point(loader, typed)
        app = _App("megasweep", loader)
        if args.resolve and args.cfg != "hydra":
            app.as_read = _as_read(next(grids(loader, name, typed)[0].points()))
        try:
            with contextlib.redirect_stdout(io.StringIO()) as shown:
                _show(app, name, parser, args)
        except SystemExit:  # Hydra has said that it does not know the package
            raise UsageError(f"--package {args.package} is unset, or is no key.") from None
        except HydraException:
            next(grids(loader, name, typed)[0].points())  # planning's error says what to use
            raise
        text = hide(shown.getvalue(), typed_secrets(request.overrides, os.environ))
        print(without_secret_variables(text, variables(loader, name, lines)), end="")


def variables(loader: Loader, name: str, lines: list[str]) -> dict[str, str]:
    """Return the variables that the config sets, whose secrets may come from a file."""
    with contextlib.suppress(HydraException):  # --info can show the defaults of a broken config
        config = trees.plain(loader.load_configuration(name, lines, RunMode.RUN))
        tables = (config.get("env"), config["hydra"]["job"]["env_set"])
        return {str(k): as_typed(v) for t in tables if isinstance(t, dict) for k, v in t.items()}
    return {}


def _show(app: App, name: str, parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if getattr(args, "help", False):
        app.app_help(name, parser, args)
    elif getattr(args, "hydra_help", False):
        app.hydra_help(name, parser, args)
    elif args.cfg:
        app.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
    else:
        app.show_info(args.info, name, args.overrides)
