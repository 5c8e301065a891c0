"""Put a command inside an image, with the folders that it needs at their own paths."""

import csv
import functools
import io
import itertools
from collections.abc import Iterable
from pathlib import Path

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.records import Job
from megasweep.sweeps.settings import Launcher


def mounts_for(job: Job, launcher: Launcher, ours: Iterable[Path]) -> list[str]:
    """As HOST:INSIDE[:ro]. A checkout that is not on this host is in the image."""
    after_flag = job.argv[job.argv.index("--data-path") + 1 :] if "--data-path" in job.argv else []
    blend = itertools.takewhile(lambda word: not word.startswith("--"), after_flag)
    needed = [*ours, *(Path(word).parent for word in blend if word.startswith("/"))]
    if job.program:
        needed += map(Path, job.program["path"])
    if job.checkout and _exists(job.checkout):
        needed.append(Path(job.checkout))
    for path in needed:
        if ":" in str(path) or ("," in str(path) and launcher.container == "pyxis"):
            raise UsageError(f"{launcher.container} cannot mount {path}. Rename it without : or ,")
    given = [mount if ":" in mount else f"{mount}:{mount}" for mount in launcher.mounts]
    return list(dict.fromkeys([*given, *(f"{path}:{path}" for path in needed)]))


_exists = functools.cache(lambda path: Path(path).exists())


def apptainer_prefix(job: Job, mounts: list[str], workdir: Path) -> list[str]:
    options = apptainer_options(job, mounts)
    return ["apptainer", "exec", *options, "--pwd", str(workdir), str(job.image)]


def apptainer_options(job: Job, mounts: list[str]) -> list[str]:
    binds = [word for mount in mounts for word in ("--mount", _apptainer_mount(mount))]
    gpus = ["--nv"] if job.device == "cuda" else []
    return [*gpus, *binds]


def _apptainer_mount(mount: str) -> str:
    """--mount is read as CSV, so unlike --bind it can hold any path."""
    source, destination, *flags = mount.split(":")
    fields = io.StringIO()
    csv.writer(fields).writerow(["type=bind", f"src={source}", f"dst={destination}", *flags])
    return fields.getvalue().rstrip("\r\n")


def pyxis_options(job: Job, mounts: list[str], workdir: Path) -> list[str]:
    """For srun."""
    return [
        f"--container-image={job.image}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-workdir={workdir}",
    ]
