"""Read many logs at once on all cores, and cache what each held."""

import base64
import contextlib
import functools
import hashlib
import json
import multiprocessing
import os
import signal
import sys
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import track

from megasweep.analysis.logs.events import is_event_file, read_events
from megasweep.analysis.logs.golden import is_json, read_golden
from megasweep.analysis.logs.launch import Launch, Memory, Problem, Steps, Timer, Validation
from megasweep.analysis.logs.reader import read_log

Reading = list[Launch] | str  # the launches, or why the file has none

_NOT_GOLDEN = "it is not valid JSON with Megatron's golden values"
_WORTH_A_POOL_BYTES = 2**23
_RECORDS: dict[str, Any] = {
    "validations": Validation,
    "memory": Memory,
    "timers": Timer,
    "problems": Problem,
}


class _Task(NamedTuple):
    log: Path
    cache_file: Path | None
    signature: str
    size: int


def read_all(logs: Mapping[Path, Path | None], *, progress: bool = False) -> dict[Path, Reading]:
    """Read each log, or its cache. `logs` maps a log to its cache file, if it has one."""
    readings: dict[Path, Reading] = {}
    tasks = []
    for log, cache_file in logs.items():
        try:
            task = _Task(log, cache_file, _signature(log), log.stat().st_size)
        except OSError as error:
            readings[log] = unreadable(error)
            continue
        if cache_file and (known := _read_cache(cache_file, task.signature)):
            readings[log] = known
        else:
            tasks.append(task)
    console = Console(stderr=True)
    hidden = not (progress and console.is_terminal and tasks)
    with _in_parallel(tasks) as done:
        bar = track(done, "Reading logs", len(tasks), console=console, transient=True)
        readings.update(done if hidden else bar)
    return readings


def unreadable(error: OSError) -> str:
    return f"it cannot be read ({error.strerror})"


@contextlib.contextmanager
def _in_parallel(tasks: list[_Task]) -> Iterator[Iterator[tuple[Path, Reading]]]:
    workers = min(len(tasks), len(os.sched_getaffinity(0)))
    is_small = sum(task.size for task in tasks) < _WORTH_A_POOL_BYTES
    if workers < 2 or is_small or multiprocessing.current_process().daemon:
        yield map(_read, tasks)
        return
    # Other start methods than fork import the caller's script again. The parent handles Ctrl-C.
    ignore_ctrl_c = (signal.SIGINT, signal.SIG_IGN)
    with multiprocessing.get_context("fork").Pool(workers, signal.signal, ignore_ctrl_c) as pool:
        yield pool.imap_unordered(_read, sorted(tasks, key=lambda task: -task.size))


def _read(task: _Task) -> tuple[Path, Reading]:
    try:
        if is_event_file(task.log):
            return task.log, read_events(task.log)
        if is_json(task.log):
            golden = read_golden(task.log)
            return task.log, [golden] if golden else _NOT_GOLDEN
        launches = read_log(task.log)
    except OSError as error:
        return task.log, unreadable(error)
    if task.cache_file:
        _write_cache(task.cache_file, task.signature, launches)
    return task.log, launches


@functools.cache
def _reader_version() -> str:
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


def _signature(log: Path) -> str:
    """Call this before reading the log, so that lines appended meanwhile make the cache stale."""
    status = log.stat()
    return f"{_reader_version()} {sys.byteorder} {status.st_size} {status.st_mtime_ns}"


def _read_cache(cache: Path, expected: str) -> list[Launch] | None:
    try:
        content = json.loads(cache.read_bytes())
        return list(map(_from_json, content["launches"])) if content["of"] == expected else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _write_cache(cache: Path, signature: str, launches: list[Launch]) -> None:
    """Write the cache if possible. The sweep's folder may belong to someone else."""
    content = {"of": signature, "launches": list(map(_as_json, launches))}
    partial = cache.with_suffix(f".{os.getpid()}.partial")
    with contextlib.suppress(OSError):
        cache.parent.mkdir(exist_ok=True)
        try:
            partial.write_text(json.dumps(content))
            partial.replace(cache)
        finally:
            partial.unlink(missing_ok=True)


def _as_json(launch: Launch) -> dict[str, Any]:
    columns = launch.steps.as_bytes().items()
    return vars(launch) | {"steps": {k: base64.b64encode(v).decode() for k, v in columns}}


def _from_json(fields: dict[str, Any]) -> Launch:
    columns = {name: array("d", base64.b64decode(text)) for name, text in fields["steps"].items()}
    records = {name: [kind(*values) for values in fields[name]] for name, kind in _RECORDS.items()}
    fields |= records | {"steps": Steps(columns)}
    return Launch(**fields)
