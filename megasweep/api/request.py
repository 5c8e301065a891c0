"""What was asked for: the overrides, and where their config is. Commands and Python share it."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import OWN_PRIMARY, PRIMARY, user_path
from megasweep.sweeps.secrets import hide, typed_secrets

if TYPE_CHECKING:
    from megasweep.sweeps.planning.plan import Plan

Folder = str | os.PathLike[str]
Words = Folder | Sequence[Folder]


class Request(NamedTuple):
    overrides: Sequence[str]
    config_dir: str | None
    config_name: str

    def plan(self) -> "Plan":
        from megasweep.sweeps.planning.plan import plan  # commands that read a folder need no Hydra

        return plan(self.overrides, config_dir=self.config_dir, config_name=self.config_name)


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir", "-cd", metavar="DIR", help="a folder with your own configs and options"
    )
    parser.add_argument(
        "--config-path", "-cp", metavar="DIR", help="the same, and start from its config.yaml"
    )
    parser.add_argument("--config-name", "-cn", metavar="NAME", help="the config to start from")
    parser.add_argument("--multirun", "-m", action="store_true", help="implied: lists always sweep")


def request_in(args: argparse.Namespace) -> Request:
    """Read Hydra's flags. As in Hydra, only `--config-path` replaces the built-in config.yaml."""
    folder, name = args.config_dir, args.config_name or PRIMARY
    if args.config_path:
        own = user_path(args.config_path)
        if folder and user_path(folder) != own:
            raise UsageError(
                "Give --config-path or --config-dir, not both. "
                "hydra.searchpath=[file:///DIR] adds another folder."
            )
        if not own.is_dir():
            raise UsageError(f"--config-path {args.config_path} is not a folder.")
        folder = args.config_path
        if name.partition(".")[0] == PRIMARY and any(own.glob(f"{PRIMARY}.y*ml")):
            name = OWN_PRIMARY
    return Request(args.overrides, folder, name)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(
            f"{message}. In Python, the only flags are --config-dir, --config-path, --config-name "
            "and --multirun."
        )


@contextmanager
def requested(
    overrides: Sequence[Words], config_dir: Folder | None, config_name: str | None
) -> Iterator[Request]:
    """Read a function's arguments. Nothing under this exits, or has a secret in its error."""
    words = [_text(w) for one in overrides for w in (one if type(one) in (list, tuple) else [one])]  # type: ignore[union-attr]
    parser = _Parser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    add_source_flags(parser)
    parser.set_defaults(config_dir=config_dir and os.fspath(config_dir), config_name=config_name)
    try:
        yield request_in(parser.parse_intermixed_args(words))
    except UsageError as error:
        error.args = (hide(str(error), typed_secrets(words, os.environ)),)
        raise error from None
    except SystemExit as error:  # such as a user's workload that parses sys.argv on import
        raise UsageError("Code that the config names tried to exit.") from error


def _text(word: object) -> str:
    if isinstance(word, str | os.PathLike):
        return str(os.fspath(word))
    raise UsageError(
        f'An override is a text, such as "train.lr=1e-3,3e-3", and not a {type(word).__name__}.'
    )
