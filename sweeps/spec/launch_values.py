"""Marks that stand for a run's own folder, name and id in its command line and its variables.

A plan holds the marks, so the values enter no id and follow a sweep folder that is moved. A launch
fills them in, but for `ATTEMPT_DIR`: each attempt has another, so the ranks fill that one in.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from megasweep.sweeps.spec.records import Job

RUN_DIR = "<<MEGASWEEP_RUN_DIR>>"  # runs/ID in the sweep folder, which all attempts share
ATTEMPT_DIR = "<<MEGASWEEP_ATTEMPT>>"
RUN_NAME = "<<MEGASWEEP_RUN_NAME>>"
RUN_ID = "<<MEGASWEEP_RUN_ID>>"
SWEEP_NAME = "<<MEGASWEEP_SWEEP_NAME>>"  # the sweep folder's own name
SWEEP_DIR = "<<MEGASWEEP_SWEEP_DIR>>"
FOLDERS = (RUN_DIR, ATTEMPT_DIR, SWEEP_DIR)
ALL = (*FOLDERS, RUN_NAME, RUN_ID, SWEEP_NAME)
MARK = re.compile(f"({'|'.join(ALL)})")

AnyJob = TypeVar("AnyJob", bound=Job)


def has_marks(text: object) -> bool:
    return bool(MARK.search(str(text)))


def differs_by_run(text: object) -> bool:
    return any(mark not in (SWEEP_NAME, SWEEP_DIR) for mark in MARK.findall(str(text)))


def values_of(job: Job, home: Path) -> dict[str, str]:
    """Return each mark's value, for a job whose folder is `home`."""
    sweep = home.parents[1]
    own = {RUN_DIR: str(home), RUN_NAME: job.name, RUN_ID: job.id}
    return own | {SWEEP_DIR: str(sweep), SWEEP_NAME: sweep.name}


def filled(value: Any, values: Mapping[str, str]) -> Any:
    """Replace the marks in a text, or in all texts of a list or a dict."""
    if isinstance(value, list):
        return [filled(item, values) for item in value]
    if isinstance(value, dict):
        return {key: filled(item, values) for key, item in value.items()}
    if isinstance(value, str) and "<<" in value:
        return MARK.sub(lambda found: values.get(found[0], found[0]), value)
    return value


def with_values(job: AnyJob, values: Mapping[str, str]) -> AnyJob:
    parts = ("argv", "env", "program", "tracking")
    return job.updated(**{part: filled(getattr(job, part), values) for part in parts})
