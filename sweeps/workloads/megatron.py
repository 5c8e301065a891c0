"""Pretraining with Megatron. A run's id is a hash of whatever decides its result."""

import functools
import itertools
import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from megasweep.sweeps import rules
from megasweep.sweeps.config.environment import CONNECTIONS, Environment
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.megatron.command_line import (
    NO_MASK,
    Flags,
    layout_flags,
    setting_flags,
    shares_start,
    start_flags,
    to_argv,
)
from megasweep.sweeps.megatron.cuda_variables import chosen_variables, variables_key
from megasweep.sweeps.megatron.preset import BALANCING, preset_flags
from megasweep.sweeps.megatron.profiler_flags import RECORD_MEMORY
from megasweep.sweeps.megatron.stand_ins import TE_VERSION
from megasweep.sweeps.rules.attention import BACKEND_VARIABLES
from megasweep.sweeps.spec.axis_flags import flagged_axes
from megasweep.sweeps.spec.datasets import read_blend
from megasweep.sweeps.spec.layout import DEFAULTS, MESH_AXES, Layout, config_key
from megasweep.sweeps.spec.path_flags import as_launched
from megasweep.sweeps.spec.records import Job, Run, digest, digest_of_json
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.spec.versions import other_release
from megasweep.sweeps.workloads import scope
from megasweep.sweeps.workloads.base import MakeRun, Workload, workload_of

# An axis that has no column counts among a run's settings, unless it is at its default.
_SETTING_AXES = [
    (place, config_key(axis), None if axis == "micro_batch_size" else DEFAULTS[axis])
    for place, axis in enumerate(Layout._fields)
    if axis not in MESH_AXES
]


@dataclass(frozen=True, kw_only=True)
class Megatron(Workload):
    is_predicted: ClassVar[bool] = True

    def uses(self) -> Sequence[str]:
        return ("model", "train", "parallel", "dtype", "impl", "fp8", "data", "megatron", "parity")

    def settled(self, s: Settings) -> Settings:
        return s

    def setting_reasons(self, s: Settings) -> list[str]:
        if s.model.source:
            return [f"model={s.model.name} is a T5 encoder; time it with workload=t5_encoder"]
        return [*_not_for_megatron(s), *rules.setting_reasons(s)]

    def layout_rules(self) -> Mapping[str, Sequence[rules.LayoutRule]]:
        return rules.LAYOUT_RULES

    def start(self, s: Settings, environment: Environment) -> Job | None:
        return _start_job(s, environment) if shares_start(s) else None

    def run_maker(self, s: Settings, environment: Environment, start: Job | None) -> MakeRun:
        return RunMaker(s, environment, start).make


def _not_for_megatron(s: Settings) -> Iterator[str]:
    if s.model.gated:
        yield "model.gated is for a T5 encoder; Megatron's gated feed-forward is model.swiglu"
    if s.hardware.device == "neuron":
        yield f"Megatron does not run on hardware={s.hardware.name}; choose a GPU or cpu"


def _spelled(flags: Flags) -> dict[str, list[str]]:
    return {name: to_argv({name: value}) for name, value in flags.items()}


def _json_item(name: str, words: list[str]) -> str:
    """Write a flag as it stands in the JSON that `digest` would hash."""
    return json.dumps({name: words})[1:-1]


@functools.lru_cache(maxsize=4096, typed=True)
def _layout_flag(name: str, value: Hashable) -> tuple[list[str], str]:
    words = to_argv({name: value})
    return words, _json_item(name, words)


def _machine(settings: Settings) -> tuple[str, str]:
    """Return the hardware and the trainer's code, as they enter an id."""
    return settings.hardware.name, settings.trainer.fingerprint + (other_release(settings) or "")


def _start_job(settings: Settings, environment: Environment) -> Job:
    """Return the job that makes the starting checkpoint for this model and seed."""
    if settings.megatron.args.get("pretrained_checkpoint"):
        raise UsageError("parity=true makes its own pretrained_checkpoint. Set parity=false.")
    layout, flags = start_flags(settings)
    # A start has the default attention backend, with which Megatron refuses a 0 in these.
    env = {k: v for k, v in environment.public.items() if k not in BACKEND_VARIABLES.values()}
    return Job(
        id=digest(_spelled(flags), layout.gpus, *_machine(settings)),
        name=f"starting checkpoint of {settings.model.name}, seed {settings.train.seed}",
        gpus=layout.gpus,
        device=settings.hardware.device,
        argv=[word for word in to_argv(as_launched(flags, {})) if word != RECORD_MEMORY],
        env=env | {CONNECTIONS: "1"},  # which suits every start, since none has FSDP
        secret_env=sorted(environment.secret),
        checkout=settings.trainer.checkout,
        script=settings.trainer.script,
        image=settings.trainer.image,
    )


class RunMaker:
    """Makes the runs of one point. What its layouts share is worked out once."""

    def __init__(self, settings: Settings, environment: Environment, start: Job | None) -> None:
        emulated = settings.fp8.in_effect if settings.emulates_fp8 else None
        data = settings.data.path and read_blend(settings.data.path).fingerprint
        start_id, trainer = start.id if start else None, settings.trainer
        self._settings = settings
        flags = setting_flags(settings)
        self._argv = to_argv(as_launched(flags, settings.megatron.args))
        self._json_items = sorted(itertools.starmap(_json_item, _spelled(flags).items()))
        kernels = [f"stand-ins for TE {TE_VERSION}"] if settings.uses_stand_in_kernels else []
        self._machine, self._inputs = _machine(settings), (emulated, data, start_id, *kernels)
        self._public = environment.public
        self._environments: dict[Hashable, tuple[dict[str, str], str]] = {}
        self._flat = _flat_settings(settings, environment)
        # An axis that a flag decides is among the settings as that flag.
        flagged = set(map(config_key, flagged_axes(settings)))
        self._axes = [axis for axis in _SETTING_AXES if axis[1] not in flagged]
        self._warnings = rules.setting_warnings(settings)
        self._shared: dict[str, Any] = {
            "name": "",
            "device": settings.hardware.device,
            "secret_env": sorted(environment.secret),
            "checkout": trainer.checkout,
            "script": trainer.script,
            "image": trainer.image,
            **workload_of(settings).labels(settings),
            "emulated_recipe": emulated,
            "start": start_id,
            "peak_tflops": settings.hardware.peak_tflops,
            "gpus_per_node": settings.gpus_per_node,
            "nvlink_domain": settings.hardware.nvlink_domain,
            "job_tokens": settings.job_tokens,
            "gpu_hour_price": settings.hardware.gpu_hour_price,
        }

    def make(self, layout: Layout, predicted: dict[str, Any]) -> Run:
        """Make the run, still without its name and its paths in the sweep folder."""
        flags = layout_flags(self._settings, layout)
        words, json_items = zip(*itertools.starmap(_layout_flag, flags.items()), strict=True)
        all_flags = ", ".join(sorted([*self._json_items, *json_items]))
        chosen = {key: layout[n] for n, key, default in self._axes if layout[n] != default}
        env, identity = self._environment(layout)
        return Run(
            id=digest_of_json(f"[{{{all_flags}}}, {layout.gpus}, {identity}"),
            env=env,
            argv=[*self._argv, *itertools.chain(*words)],
            settings=self._flat | chosen,
            warnings=self._warnings + rules.layout_warnings(self._settings, layout),
            **self._shared,
            **predicted,
            **layout._asdict(),
        )

    def _environment(self, at: Layout) -> tuple[dict[str, str], str]:
        """Return the run's variables, and the end of its id's JSON, which includes them."""
        key = variables_key(at)
        if key not in self._environments:
            env = self._public | chosen_variables(self._settings, at)
            identity = json.dumps((*self._machine, env, *self._inputs), sort_keys=True)
            self._environments[key] = env, identity[1:]
        return self._environments[key]


def _flat_settings(settings: Settings, environment: Environment) -> dict[str, Any]:
    """Return what a run records of its point, by config key."""
    blend = read_blend(settings.data.path) if settings.data.path else None
    trainer = settings.trainer
    # On a GPU `auto` stays, so that what it chooses for each layout does not set the runs apart.
    unsplit = Layout(gpus=1, dp=1, tp=1, pp=1)
    chosen = chosen_variables(settings, unsplit) if settings.hardware.is_cpu else {}
    variants = settings.model.variant_flags
    tree = {
        "model": {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in vars(settings.model).items()
            if key != "name" and (value or key == "swiglu") and key not in variants
        },
        "train": vars(settings.train) | {"micro_batch_size": None},
        "fp8": settings.fp8.in_effect,
        "data": {"path": list(blend.argv), "digest": blend.fingerprint[:8]} if blend else {},
        "megatron": {
            "path": trainer.checkout,
            "script": trainer.script,
            "version": other_release(settings),
            "digest": (trainer.checkout or trainer.script) and trainer.fingerprint[:8],
        },
        # These follow the training's settings in a run's name, as the other flags do.
        **{f"model.{name}": value for name, value in variants.items()},
        "megatron.args": {
            # As a flag, since runs that differ under `data.` count as having seen other data.
            NO_MASK: False if settings.data.attention_mask else None,
            # The preset's other flags only change the speed, and go by its name.
            BALANCING: preset_flags(settings, is_sharded=False).get(BALANCING),
            **settings.megatron.args,
        },
        "env": environment.public | chosen,
        "parity": shares_start(settings),
        "preset": None if settings.preset.name == "none" else settings.preset.name,
        "image": trainer.image,
    }
    return {key: value for key, value in scope.flat(tree).items() if value is not None}
