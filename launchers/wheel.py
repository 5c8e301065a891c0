"""Make the pinned megatron-core wheel importable for the ranks.

The wheel declares Python 3.12, so pip refuses it on 3.11 although NVIDIA builds it for 3.11.
There, and beside another installed version, it is kept in megasweep's cache.
"""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.trainer import WHEEL_VERSION

REQUIREMENT = f"megatron-core=={WHEEL_VERSION}"
PIP_OPTIONS = ("--no-deps", "--ignore-requires-python", "--only-binary=:all:", "--target")


def cache_folder() -> Path:
    if chosen := os.environ.get("MEGASWEEP_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "megasweep")


def wheel_folder() -> Path:
    return cache_folder() / f"megatron-core-{WHEEL_VERSION}-{sysconfig.get_config_var('SOABI')}"


def provide_wheel(say: Callable[[str], None], *, portable: bool = False) -> Path | None:
    """The folder to put on the ranks' path, or None when the right version is installed.

    `portable` asks for a folder in any case, for ranks that run another Python.
    """
    try:
        if not portable and importlib.metadata.version("megatron-core") == WHEEL_VERSION:
            return None
    except importlib.metadata.PackageNotFoundError:
        pass
    folder = wheel_folder()
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.parent / "fetch.lock"):
                if not folder.is_dir():
                    say(f"{REQUIREMENT} is needed. Fetching it once, into {folder}")
                    _fetch(folder)
        except OSError as error:
            raise UsageError(
                f"Cannot write the cache {folder.parent}: {error.strerror}. "
                "Name a writable folder in the variable MEGASWEEP_CACHE."
            ) from None
    return folder


def _fetch(folder: Path) -> None:
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    result = subprocess.run(
        [sys.executable, "-P", *_pip(), "install", "--quiet", *PIP_OPTIONS, partial, REQUIREMENT],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        shutil.rmtree(partial, ignore_errors=True)
        reason = result.stderr.strip().rpartition("\n")[2]
        raise UsageError(
            f"Could not fetch {REQUIREMENT}: {reason}\nWith a copy of the wheel, run: "
            f"pip install {' '.join(PIP_OPTIONS)} {folder} WHEEL"
        )
    partial.rename(folder)


def _pip() -> list[str]:
    """Environments made by uv have no pip, but Python bundles one that runs from its wheel."""
    bundled = sorted(Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled").glob("pip-*.whl"))
    if importlib.util.find_spec("pip") is None and bundled:
        return [str(bundled[-1] / "pip")]
    return ["-m", "pip"]
