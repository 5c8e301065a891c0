"""Ask the Megatron that would train each run whether it accepts the run's arguments."""

import functools
import importlib.util
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from megasweep.launchers.command.snapshots import Snapshots
from megasweep.launchers.command.trainer_command import uses_our_python
from megasweep.launchers.command.warm import WarmServers
from megasweep.launchers.validation.cache import Answer, Question, ValidationCache
from megasweep.launchers.validation.server import MegatronImport, ValidationServer
from megasweep.sweeps.errors import UsageError, only_for_megatron
from megasweep.sweeps.megatron.stand_ins import CAPABILITY_VARIABLE
from megasweep.sweeps.planning.plan import Plan, Validation
from megasweep.sweeps.spec import launch_values
from megasweep.sweeps.spec.launch_values import has_marks, with_values
from megasweep.sweeps.spec.records import Job, Run, digest
from megasweep.sweeps.spec.trainer import WHEEL_VERSION
from megasweep.sweeps.spec.versions import lacks_checkout

_BATCH = 250  # questions; the answers are saved after each batch
_WORTH_A_NOTICE = 100  # questions, which take several seconds
_ANY_RUN = dict.fromkeys(launch_values.ALL, "run")


def why_not_askable(run: Run) -> str | None:
    """Return the reason, if the run's own Megatron is not on this machine."""
    if release := run.settings.get("megatron.version"):
        return (
            f"the built-in Megatron {WHEEL_VERSION} cannot speak for megatron.version={release}, "
            "so megasweep's rules for that release do; megatron.path=DIR asks a checkout of it"
        )
    if run.checkout and not Path(run.checkout).exists():
        return f"{run.checkout} is only in the image; give megatron.path a copy on this machine"
    if run.script and not Path(run.script).exists():
        in_image = f"{run.script} is only in the image; give megatron.script a copy on this machine"
        return lacks_checkout(run.script) or in_image
    return None


class Validator(ExitStack):
    """Validates one sweep's runs. Megatron is imported when first needed, and kept until closed."""

    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        super().__init__()
        self.servers = self.enter_context(WarmServers())
        # Here, since the Megatron that is asked must be the one that trains.
        self.snapshots = Snapshots(plan.sources, plan.launcher, plan.secrets)
        self._launcher, self._say = plan.launcher, say
        self._own_paths = tuple(f"{plan.out}/{part}/" for part in ("runs", "starts"))
        self._capabilities = {gpu.name: gpu.compute_capability for gpu in plan.hardware}
        self._cache_for = functools.cache(ValidationCache)  # by checkout and script
        self._started: dict[MegatronImport, ValidationServer] = {}

    def validate(self, plan: Plan, runs: Sequence[Run], starts: Iterable[Job]) -> Validation:
        """Validate `runs`, and those of `starts` that make their starting checkpoints."""
        if plan.validate is True and all(run.program for run in plan.runs):
            raise only_for_megatron("validate=true", plan.runs[0].workload)
        answers = {r.id: Answer(not_asked=why) for r in runs if (why := why_not_askable(r))}
        to_ask = [run for run in runs if run.id not in answers]
        hardware = {run.start: run.hardware for run in to_ask}
        needed = [(job, hardware[job.id]) for job in starts if job.id in hardware]
        answers |= self._ask([*needed, *((run, run.hardware) for run in to_ask)])
        validation = Validation()
        for run in runs:
            own = answers[run.id]
            # For a release that is not here, megasweep's rules have done all that can be done.
            if own.not_asked and plan.validate is True and "megatron.version" not in run.settings:
                why = own.not_asked.rstrip(".")
                raise UsageError(f"validate=true cannot be done: {why}. Or set validate=false.")
            _record(validation, run, own, answers.get(run.start or "", Answer()))
        return validation

    def _ask(self, jobs: Sequence[tuple[Job, str]]) -> dict[str, Answer]:
        """Return the answers by job id. Each job comes with the name of its hardware."""
        answers: dict[str, Answer] = {}
        unknown: dict[MegatronImport, dict[str, tuple[Question, list[Job]]]] = {}
        for job, hardware in jobs:
            question = self._question(job, hardware)
            if known := self._cache_for(job.checkout, job.script).get(key := digest(question)):
                answers[job.id] = known
            else:
                own = unknown.setdefault(MegatronImport.of(job), {})
                own.setdefault(key, (question, []))[1].append(job)
        if (number := sum(map(len, unknown.values()))) > _WORTH_A_NOTICE:
            self._say(f"Putting {number:,} distinct jobs to Megatron; validate=false skips that.")
        for imported, own in unknown.items():  # all at once, so that their imports overlap
            if imported not in self._started:
                alike = [job for _, askers in own.values() for job in askers]
                self._started[imported] = self._start(imported, alike)
        for imported, own in unknown.items():
            questions = {key: question for key, (question, _) in own.items()}
            for key, answer in self._answers(imported, questions):
                answers |= {job.id: answer for job in own[key][1]}
        return answers

    def _question(self, job: Job, hardware: str) -> Question:
        """Leave out the seed and the sweep's paths, so that repeats and folders share an answer."""
        job = with_values(job, _ANY_RUN)
        argv = [Path(w).name if w.startswith(self._own_paths) else w for w in job.argv]
        if (job.flag("--seed") or "").isdecimal():
            argv[argv.index("--seed") + 1] = "1"
        env = dict.fromkeys(job.secret_env, "secret") | job.env
        if job.device != "cpu":
            env[CAPABILITY_VARIABLE] = str(self._capabilities[hardware])
            if uses_our_python(job, self._launcher) and _lacks_apex_beside_te():
                argv.append("--no-gradient-accumulation-fusion")  # the trainer adds this flag too
        return Question(job.gpus, argv, env, bool(job.image or self._launcher.setup))

    def _start(self, imported: MegatronImport, jobs: list[Job]) -> ValidationServer:
        """Start a server with the variables that its jobs share, if they all use this Python."""
        ours = [job for job in jobs if uses_our_python(job, self._launcher)]
        shared = set.intersection(*(set(job.env.items()) for job in jobs))
        env = {k: v for k, v in shared if not has_marks(v)} if len(ours) == len(jobs) else {}
        snapshot = self._snapshot(jobs[0]) if imported.checkout or imported.script else None
        server = ValidationServer(self.servers, imported, env, self._say, snapshot)
        alike = next((job for job in ours if job.env == env), None)
        if alike and imported.may_train and not server.failure:
            self.servers.offer(alike, server.address)
        return server

    def _snapshot(self, job: Job) -> str | None:
        """Save the job's snapshot elsewhere, since a plan that is refused leaves no folder."""
        root = Path(self.servers.enter_context(tempfile.TemporaryDirectory(prefix="megasweep-")))
        self.snapshots.save([job], root)
        return self.snapshots.attached(job, root).snapshot

    def _answers(
        self, imported: MegatronImport, questions: dict[str, Question]
    ) -> Iterator[tuple[str, Answer]]:
        keys, server = list(questions), self._started[imported]
        for done in range(0, len(keys), _BATCH):
            if done and not server.failure:
                self._say(f"  {done:,} of {len(keys):,} checked")
            batch = keys[done : done + _BATCH]
            answers = dict(zip(batch, server.ask([questions[key] for key in batch]), strict=True))
            if not server.failure:
                self._cache_for(imported.checkout, imported.script).add(answers)
            yield from answers.items()


def _record(validation: Validation, run: Run, own: Answer, start: Answer) -> None:
    if own.not_asked:
        validation.left_out.setdefault(own.not_asked, []).append(run)
        return
    validation.asked.append(run)
    if own.refused:
        validation.refused.setdefault(f"Megatron refuses it: {own.refused}", []).append(run)
    elif start.refused:
        reason = "Megatron refuses the job that makes its start, which parity=false does without"
        validation.refused.setdefault(f"{reason}: {start.refused}", []).append(run)
    elif own.unchecked or start.unchecked or start.not_asked:
        why = own.unchecked or f"its start: {start.unchecked or start.not_asked}"
        validation.unchecked.setdefault(why, []).append(run)


def _lacks_apex_beside_te() -> bool:
    """If TE is installed here, the jobs run here. Any other environment is taken to have Apex."""
    find = importlib.util.find_spec
    return bool(find("transformer_engine") and not find("fused_weight_gradient_mlp_cuda"))
