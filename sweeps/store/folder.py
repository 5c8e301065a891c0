"""The sweep folder, which is all the state that there is. docs/running.md has its format."""

import fcntl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megasweep.ranks.trackers.choices import RECORD as TRACKERS_RECORD
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import read_json, write_json
from megasweep.sweeps.spec.axis_flags import axes_in
from megasweep.sweeps.spec.flag_effects import args_in
from megasweep.sweeps.spec.flag_homes import home_of, with_current_keys, with_variants_in_model
from megasweep.sweeps.spec.launch_values import AnyJob, values_of, with_values
from megasweep.sweeps.spec.naming import named
from megasweep.sweeps.spec.records import Job, Rejected, Run
from megasweep.sweeps.spec.stages import implied_vpp
from megasweep.sweeps.store.attempts import Attempt, Record, Status, attempts_in

FORMAT_VERSION = 2
_DEFAULTS_KEY = "gpu_defaults"  # absent if the folder keeps the earlier defaults


@dataclass(frozen=True, kw_only=True)
class Manifest:
    runs: list[Run]
    starts: list[Job]
    rejected: list[Rejected]
    # With the runs that Megatron refused, so that names do not depend on whether it was asked.
    named_among: Sequence[Run] = ()


@dataclass(frozen=True)
class State:
    """Where a job stands: its latest attempt, if it has one, and that attempt's record."""

    attempt: Attempt | None
    record: Record
    slurm_job: str | None = None  # while Slurm has it queued or running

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

    def as_launched(self, job: AnyJob) -> AnyJob:
        """Return the job with its own folder, name and id in place of their marks."""
        return with_values(job, values_of(job, self.home(job)))

    def profile_of(self, run: Run) -> "SweepFolder":
        """Return the folder of the short runs that profile a run, which is a sweep of its own."""
        return SweepFolder(self.home(run) / "profile")

    def start_checkpoint(self, start_id: str) -> Path:
        return self.root / "starts" / start_id / "checkpoint"

    def cache_file(self, job_id: str, attempt: Attempt) -> Path:
        """Return the file that keeps what was read from an attempt's log."""
        return self.root / ".cache" / f"{job_id}-{attempt.number}.json"

    def skip_notice(self, job: Job) -> Path:
        return self.home(job) / "skipped.txt"

    def state(self, job: Job) -> State:
        """Read a job's state from its own files alone. `states.survey` also asks Slurm."""
        attempts = attempts_in(self.home(job))
        latest = attempts[-1] if attempts else None
        with suppress(FileNotFoundError):
            cause = self.skip_notice(job).read_text(errors="replace").strip()
            return State(latest, Record(status=Status.SKIPPED, cause=cause))
        return State(latest, latest.read() if latest else Record(status=Status.PENDING))

    def trackers_of(self, run: Run) -> dict[str, str]:
        """Return where each tracker has the run, as its last rank noted."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            noted = read_json(self.home(run) / TRACKERS_RECORD)
            return {name: str(facts["where"]) for name, facts in noted.items()}
        return {}

    def has_start(self, start_id: str) -> bool:
        """Look for the file that Megatron writes last, since people delete checkpoints."""
        return (self.start_checkpoint(start_id) / "latest_checkpointed_iteration.txt").exists()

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
            runs = map(_with_all_axes, content["runs"]) if version < 2 else content["runs"]
            return Manifest(
                runs=[Run(**_with_flagged_axes(_with_model_keys(run))) for run in runs],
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

    def has_earlier_gpu_runs(self) -> bool:
        """Whether Megatron's GPU runs were added here before their defaults changed."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = read_json(self.manifest_path)
            on_gpu = (run["device"] == "cuda" and not run.get("program") for run in content["runs"])
            return _DEFAULTS_KEY not in content and any(on_gpu)
        return False

    def add(self, planned: Manifest) -> Manifest:
        """Add a plan to what is here, and return it with the names that its runs have here."""
        old = self.read() if self.exists() else Manifest(runs=[], starts=[], rejected=[])
        names = {run.id: run.name for run in old.runs}
        among = planned.named_among or planned.runs
        new = named([run for run in among if run.id not in names], taken=old.runs)
        names |= {run.id: run.name for run in new}
        runs = [replace(run, name=names[run.id]) for run in planned.runs]
        rejected = dict.fromkeys([*old.rejected, *planned.rejected])
        content = {
            "format_version": FORMAT_VERSION,
            **({} if self.has_earlier_gpu_runs() else {_DEFAULTS_KEY: 2}),
            "runs": _latest_by_id([*old.runs, *runs]),
            "starts": _latest_by_id([*old.starts, *planned.starts]),
            "rejected": [vars(point) for point in rejected],
        }
        write_json(self.manifest_path, content)
        return replace(planned, runs=runs)

    @contextmanager
    def locked(self, on_wait: Callable[[], None]) -> Iterator[int]:
        """Create the folder, and be the only command that launches from it.

        A child that is given the yielded descriptor holds the lock even if this process is killed.
        """
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            lock = (self.root / ".lock").open("a")
        except OSError as error:
            reason = "it is a file" if self.root.is_file() else error.strerror
            raise UsageError(
                f"Cannot write the sweep folder {self.root}: {reason}. Choose another with out=DIR."
            ) from None
        with lock:
            if not _try_lock(lock.fileno()):
                on_wait()
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def is_locked(self) -> bool:
        try:
            with (self.root / ".lock").open("r+") as lock:
                return not _try_lock(lock.fileno())
        except OSError:
            return False


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UsageError(
            f"The sweep folder's file system cannot lock files ({error.strerror}). Choose another "
            "with out=DIR, or have it mounted with flock."
        ) from None
    return True


def _latest_by_id(jobs: Sequence[Job]) -> list[dict[str, object]]:
    return list({job.id: vars(job) for job in jobs}.values())


def _with_all_axes(run: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew dp, tp, pp and sp. Any other axis was a flag in `megatron.args`."""
    args = args_in(run["settings"])
    settings = with_current_keys(run["settings"])
    axes = {"etp": run["tp"] if settings.get("model.num_experts") else 1}
    for key, value in filter(None, (home_of(flag, value) for flag, value in args.items())):
        if key.startswith("parallel.") and value is not None:
            axes[key.removeprefix("parallel.")] = value
    if vpp := implied_vpp(settings["model.num_layers"], args, run["pp"]):
        axes["vpp"] = vpp
    axes["micro_batch_size"] = settings["train.micro_batch_size"]
    return run | axes | {"settings": settings}


def _with_model_keys(run: dict[str, Any]) -> dict[str, Any]:
    return run | {"settings": with_variants_in_model(run["settings"])}


def _with_flagged_axes(run: dict[str, Any]) -> dict[str, Any]:
    """A run from before FSDP, the dispatcher and the like were axes has only their flags."""
    if "fsdp" in run or run.get("program"):
        return run
    axes = axes_in(args_in(run["settings"]))
    if run.get("recompute") != "selective":
        axes.pop("recompute_modules", None)
    return run | axes
