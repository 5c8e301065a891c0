"""Make the run of a workload that gives a `Program`."""

import inspect
import json
from pathlib import Path
from typing import Any

from megasweep.sweeps.config.environment import Environment
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.layout import DEFAULTS, MESH_AXES, RELEASED_AXES, Layout, config_key
from megasweep.sweeps.spec.records import Run, digest
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.spec.trainer import find_trainer
from megasweep.sweeps.workloads import scope
from megasweep.sweeps.workloads.base import workload_of
from megasweep.sweeps.workloads.user_code import find_function


def program_run(s: Settings, environment: Environment, at: Layout, _: dict[str, Any]) -> Run:
    """Make a layout's run. The last argument is its predictions, of which a program has none."""
    workload, trainer = workload_of(s), find_trainer(None, s.image)
    program = _as_json(vars(workload.program(s, at)), workload.name)
    program["path"] += _folder_of(workload)
    program["fingerprint"] += _code_of(program, workload.name)
    released = {axis: getattr(at, axis) for axis in RELEASED_AXES}
    later = {k: v for k, v in at._asdict().items() if k not in released and v != DEFAULTS[k]}
    settings = _as_json(_settings(s, released | later, environment, trainer.image), workload.name)
    labels, point = workload.labels(s), workload.chart_point(s, at, settings)
    # Without its paths, so that moving a project keeps the completed runs.
    code, axes = program | {"path": None}, [*released.values(), *sorted(later.items())]
    if s.job_tokens and program["is_timed"]:
        raise UsageError(
            f"job_tokens does not apply to workload={workload.name}, which times calls."
        )
    # A budget counts only by what it has made of the program and its steps.
    deciding = scope.without(settings, "train.tokens")
    return Run(
        id=digest(code, deciding, labels, axes, s.image and trainer.fingerprint),
        name="",
        device=s.hardware.device,
        argv=program["command"] or [program["entry"], json.dumps(program["arguments"])],
        env=environment.public,
        secret_env=sorted(environment.secret),
        checkout=None,
        image=trainer.image,
        program=program,
        work=_as_json(workload.work(s, at, settings), workload.name),
        chart_point=_as_json(vars(point), workload.name) if point else None,
        emulated_recipe=None,
        start=None,
        settings=settings,
        peak_tflops=s.hardware.peak_tflops,
        gpus_per_node=s.gpus_per_node,
        nvlink_domain=s.hardware.nvlink_domain,
        job_tokens=s.job_tokens,
        gpu_hour_price=s.hardware.gpu_hour_price,
        **labels,
        **at._asdict(),
    )


def _folder_of(workload: object) -> list[str]:
    """Return the folder of a workload that is in no package, since its ranks' code is beside it."""
    kind = type(workload)
    return [] if "." in kind.__module__ else [str(Path(inspect.getfile(kind)).parent)]


def _code_of(program: dict[str, Any], workload: str) -> str:
    """Digest a user's entry. Ours get no digest, so that an upgrade keeps the completed runs."""
    entry = program["entry"]
    if not entry or entry.startswith("megasweep."):
        return ""
    if entry.partition(":")[0].endswith(".py"):
        raise UsageError(f"workload={workload} has the entry {entry}. Name its module, not a file.")
    return find_function(f"workload={workload}'s entry", entry, program["path"]).digest


def _settings(
    s: Settings, axes: dict[str, Any], environment: Environment, image: str | None
) -> dict[str, Any]:
    chosen = {config_key(a): value for a, value in axes.items() if a not in MESH_AXES}
    chosen |= scope.flat(s.sharding, "sharding.")
    uses = scope.used_keys(s)
    used = {
        key: value
        for key, value in (scope.shared_settings(s) | chosen).items()
        if "." in key and not key.endswith(".name") and scope.covers(uses, key)
        if value is not False
    }
    everything = used | workload_of(s).varied() | scope.flat(environment.public, "env.")
    return {k: v for k, v in (everything | {"image": image}).items() if v is not None}


def _as_json(content: dict[str, Any], workload: str) -> dict[str, Any]:
    """Return the content as it will be read back from the sweep folder."""
    try:
        return dict(json.loads(json.dumps(content)))
    except (TypeError, ValueError) as error:
        raise UsageError(f"workload={workload} has a value that is not JSON: {error}.") from None
