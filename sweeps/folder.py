"""The sweep folder, which is all the state that there is. docs/sweep-folder.md has its format."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from megasweep.sweeps.attempts import Attempt, Record, Status, attempts_in
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import read_json, write_json
from megasweep.sweeps.naming import named
from megasweep.sweeps.records import Job, Rejected, Run

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Manifest:
    runs: list[Run]
    starts: list[Job]
    rejected: list[Rejected]


@dataclass(frozen=True)
class State:
    """Where a job stands: its latest attempt, if it has one, and that attempt's record."""

    attempt: Attempt | None
    record: Record

    @property
    def status(self) -> Status:
        return self.record.status

    @property
    def log(self) -> Path | None:
        return self.attempt.log if self.attempt and self.attempt.log.exists() else None


@dataclass(frozen=True)
class SweepFolder:
    root: Path

    @property
    def manifest_path(self) -> Path:
        return self.root / "sweep.json"

    @property
    def report_path(self) -> Path:
        return self.root / "report.html"

    def exists(self) -> bool:
        return self.manifest_path.is_file()

    def home(self, job: Job) -> Path:
        return self.root / ("runs" if isinstance(job, Run) else "starts") / job.id

    def start_checkpoint(self, start_id: str) -> Path:
        return self.root / "starts" / start_id / "checkpoint"

    def state(self, job: Job) -> State:
        attempts = attempts_in(self.home(job))
        if not attempts:
            return State(None, Record(status=Status.PENDING))
        return State(attempts[-1], attempts[-1].read())

    def has_start(self, start: Job) -> bool:
        """People delete checkpoints to free the disk, so a completed job is not enough."""
        tracker = self.start_checkpoint(start.id) / "latest_checkpointed_iteration.txt"
        return self.state(start).status == Status.COMPLETED and tracker.exists()

    def read(self) -> Manifest:
        if not self.exists():
            problem = "has no sweep.json" if self.root.is_dir() else "is not a folder"
            raise UsageError(f"{self.root} {problem}. Give the out= folder of a sweep.")
        try:
            content = read_json(self.manifest_path)
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise UsageError(
                    f"{self.root} has format version {version}, and this megasweep reads up to "
                    f"{FORMAT_VERSION}. Upgrade megasweep."
                )
            return Manifest(
                runs=[Run(**run) for run in content["runs"]],
                starts=[Job(**job) for job in content["starts"]],
                rejected=[
                    Rejected(**point | {"reasons": tuple(point["reasons"])})
                    for point in content["rejected"]
                ],
            )
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{self.manifest_path} is damaged ({error}). Move it away and repeat the sweep's "
                "command, which lists the runs again and keeps the completed ones."
            ) from None

    def add(self, planned: Manifest) -> list[Run]:
        """Add a plan to what is here, and return its runs under the names that they have here."""
        old = self.read() if self.exists() else Manifest(runs=[], starts=[], rejected=[])
        names = {run.id: run.name for run in old.runs}
        new = named([run for run in planned.runs if run.id not in names], taken=old.runs)
        names |= {run.id: run.name for run in new}
        runs = [replace(run, name=names[run.id]) for run in planned.runs]
        content = {
            "format_version": FORMAT_VERSION,
            "runs": _latest_by_id([*old.runs, *runs]),
            "starts": _latest_by_id([*old.starts, *planned.starts]),
            "rejected": [
                vars(point) for point in dict.fromkeys([*old.rejected, *planned.rejected])
            ],
        }
        write_json(self.manifest_path, content)
        return runs

    @contextmanager
    def locked(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Create the folder, and be the only command that launches from it."""
        lock = FileLock(self.root / ".lock")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
        except OSError as error:
            reason = "it is a file" if self.root.is_file() else error.strerror
            raise UsageError(
                f"Cannot write the sweep folder {self.root}: {reason}. Choose another with out=DIR."
            ) from None
        try:
            yield
        finally:
            lock.release()


def _latest_by_id(jobs: Sequence[Job]) -> list[dict[str, object]]:
    return list({job.id: vars(job) for job in jobs}.values())
