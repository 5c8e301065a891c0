"""One composed config as typed dataclasses. The defaults are in conf/config.yaml."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, make_dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from megasweep.sweeps.spec.axis_settings import setting_type
from megasweep.sweeps.spec.fields import (
    AboveZero,
    Amount,
    BatchAxis,
    Count,
    Fraction,
    Many,
    Number,
    Positive,
    Scalar,
    Size,
    Sizes,
    Tokens,
    as_switch,
    strict,
)
from megasweep.sweeps.spec.layout import AXES, PARALLEL_AXES, Layout, setting_name
from megasweep.sweeps.spec.model import Model
from megasweep.sweeps.spec.model.architecture import Architecture, architecture_of
from megasweep.sweeps.spec.naming import recipe_name
from megasweep.sweeps.spec.trainer import Trainer, find_trainer

_FP8_OPTIONS = ("hybrid", "e4m3", "current", "blockwise", "mxfp8", "nvfp4")
_SEED_LIMIT = 2**31
_OWN_SBATCH_OPTIONS = {
    "time": "launcher.timeout_min",
    "array": "launcher.max_parallel",
    "no-requeue": "launcher.max_requeues",
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "launcher.gpus_per_node"),
    **dict.fromkeys(("job-name", "output", "error", "signal", "dependency", "wait"), "megasweep"),
}
# These need no value, so `yes` and `no` switch them. Others take the word: kill-on-invalid-dep=yes.
_SBATCH_SWITCHES = (
    *("exclusive", "requeue", "contiguous", "overcommit", "oversubscribe", "hold", "no-kill"),
    *("spread-job", "use-min-nodes", "get-user-env", "reboot", "ignore-pbs", "quiet", "verbose"),
)


def _split(value: object) -> str:
    """Check `train.split`, since Megatron would silently misread `98;2` or `-1,2`."""
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value).replace(" ", "")
    if not re.fullmatch(r"\d+(\.\d+)?(,\d+(\.\d+)?){0,2}", text) or not float(text.split(",")[0]):
        raise ValueError("it should be the training, validation and test shares, such as 98,2,0")
    return text


def _one_line(text: str) -> str:
    """Refuse a line break, which would end an #SBATCH line and run the rest as a command."""
    if not text or not text.isprintable():
        raise ValueError("it should be one line of text")
    return text


def _joined(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _sbatch_options(options: dict[str, Any]) -> dict[str, Any]:
    named = {name.lstrip("-").replace("_", "-"): value for name, value in options.items()}
    for name in named:
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"{name!r} is not the long name of an sbatch option")
        if name in _OWN_SBATCH_OPTIONS:
            raise ValueError(f"--{name} is set by {_OWN_SBATCH_OPTIONS[name]}")
    return {name: as_switch(v) if name in _SBATCH_SWITCHES else v for name, v in named.items()}


def _not_a_clock(value: object) -> object:
    """Slurm reads 1:30 as 90 seconds and people as 90 minutes, so neither is assumed."""
    if isinstance(value, str) and ":" in value:
        raise ValueError("it should be a number of minutes, such as 90 for an hour and a half")
    return value


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"it should be a regular expression ({error})") from None
    return text


_Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Minutes = Annotated[float, Field(gt=0, le=10**6), Number, BeforeValidator(_not_a_clock)]
Line = Annotated[str, AfterValidator(_one_line)]
Names = Annotated[Line, BeforeValidator(_joined)]
SbatchOptions = Annotated[
    dict[str, bool | int | float | Line | None], AfterValidator(_sbatch_options)
]


@strict
@dataclass(frozen=True, kw_only=True)
class Train:
    micro_batch_size: BatchAxis
    global_batch_size: Positive
    train_iters: Positive
    seed: Annotated[int, Field(gt=0, lt=_SEED_LIMIT), Number]  # Megatron refuses 0
    lr: Amount
    min_lr: Amount
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"]
    lr_warmup_iters: Count
    adam_beta1: Fraction
    adam_beta2: Fraction
    weight_decay: Amount
    clip_grad: Amount
    attention_dropout: Fraction
    hidden_dropout: Fraction
    split: Annotated[str, BeforeValidator(_split)]
    eval_iters: Count
    eval_interval: Positive | None
    log_interval: Positive
    tokens: Tokens | None = None
    tokens_per_parameter: Annotated[float, Field(gt=0, le=10**9), Number] | None = None
    common_batch_size: Positive | None = None
    evals: Positive | None = None
    eval_tokens: Tokens | None = None
    lr_wsd_decay_fraction: Annotated[float, Field(gt=0, le=1), Number] | None = None


@strict
@dataclass(frozen=True, kw_only=True)
class Fp8:
    name: str
    format: Literal["hybrid", "e4m3", "e2m1"] | None
    recipe: Literal["delayed", "tensorwise", "blockwise", "mxfp8", "nvfp4"] | None
    margin: Annotated[int, Field(ge=0, le=64), Number]
    amax_history_len: Positive
    amax_compute_algo: Literal["max", "most_recent"]

    def __post_init__(self) -> None:
        if (self.format is None) != (self.recipe is None):
            raise ValueError("format and recipe go together; choose both with fp8=NAME")
        if (self.format == "e2m1") != (self.recipe == "nvfp4"):
            raise ValueError("format e2m1 and recipe nvfp4 go together")
        if self.name == "none" and self.recipe:
            raise ValueError("fp8=none has no format or recipe; choose them with fp8=NAME")

    @property
    def label(self) -> str:
        """The name in tables. A built-in name follows any override of `format` or `recipe`."""
        if self.format is None or self.recipe is None:
            return "none"
        return recipe_name(self.format, self.recipe) if self.name in _FP8_OPTIONS else self.name

    @property
    def in_effect(self) -> dict[str, Any]:
        """The settings that this recipe reads. Points that differ only in the others are one."""
        if self.recipe is None:
            return {}
        if self.recipe == "delayed":
            return {key: value for key, value in vars(self).items() if key != "name"}
        return {"format": self.format, "recipe": self.recipe}


@strict
@dataclass(frozen=True, kw_only=True)
class Hardware:
    name: str
    device: Literal["cuda", "cpu", "neuron"]
    compute_capability: Amount | None
    memory_gb: Amount | None
    peak_tflops: Amount | None
    gpus_per_node: Size
    nvlink_domain: Size | None = None
    gpu_name: Annotated[str, AfterValidator(_pattern)] | None
    multicast: bool | None = None
    memory_gb_s: AboveZero | None
    node_link_gb_s: AboveZero | None
    network_gb_s: AboveZero | None
    host_link_gb_s: AboveZero = 64
    matmul_efficiency: AboveZero
    attention_efficiency: AboveZero
    memory_efficiency: AboveZero
    node_link_efficiency: AboveZero
    network_efficiency: AboveZero
    node_link_latency_us: Amount
    network_latency_us: Amount
    launch_us: Amount
    fp8_speedup: AboveZero
    expert_efficiency: AboveZero = 0.8
    expert_launch_factor: AboveZero = 1
    all_to_all_efficiency: AboveZero = 0.8
    activation_factor: AboveZero
    usable_memory: AboveZero
    gpu_hour_price: Amount | None = None

    def __post_init__(self) -> None:
        if self.device == "cuda" and self.compute_capability is None:
            raise ValueError("a GPU needs a compute_capability, such as 9.0")

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def has_multicast(self) -> bool:
        """Whether the GPUs have CUDA multicast, which tp_comm_overlap uses unless told not to."""
        by_generation = 9 <= (self.compute_capability or 0) < 11
        return by_generation if self.multicast is None else self.multicast

    @cached_property
    def has_speeds(self) -> bool:
        """Whether step times can be predicted."""
        return all((self.peak_tflops, self.memory_gb_s, self.node_link_gb_s, self.network_gb_s))


_ParallelAxes: Any = make_dataclass(
    "_ParallelAxes",
    [(setting_name(axis), setting_type(axis)) for axis in PARALLEL_AXES],
    frozen=True,
)


@strict
@dataclass(frozen=True, kw_only=True)
class Parallel(_ParallelAxes):  # type: ignore[misc]
    """Has a tuple of the given values for each of `PARALLEL_AXES`, or None if there are none."""

    sizes: Sizes | None


@strict
@dataclass(frozen=True, kw_only=True)
class Preset:
    name: Literal["none", "throughput"]


@strict
@dataclass(frozen=True, kw_only=True)
class Data:
    path: str | tuple[str, ...] | None
    attention_mask: bool = False


@strict
@dataclass(frozen=True, kw_only=True)
class Megatron:
    path: str | None
    script: Line | None = None
    version: str | None
    args: dict[str, Scalar | list[Scalar] | None]


@strict
@dataclass(frozen=True, kw_only=True)
class Launcher:
    name: Literal["local", "slurm"]
    max_parallel: Positive | None
    timeout_min: Minutes | None
    hang_factor: Annotated[float, Field(gt=1), Number] | None
    hang_min: Minutes
    startup_min: Minutes
    container: Literal["none", "apptainer", "pyxis"]
    mounts: Annotated[tuple[Line, ...], Many]
    python: Line | None
    devices: Annotated[tuple[str, ...], Field(min_length=1), Many] | None
    partition: Names | None
    account: Line | None
    qos: Line | None
    constraint: Line | None
    exclude: Names | None
    readmit: Names | None = None
    gpus_per_node: Size | None
    gpu_request: Literal["gres", "gpus-per-node", "none"]
    gpu_type: Line | None
    cpus_per_gpu: Positive | None
    supervisor_python: Line | None = None  # the jobs that an older version queued have none
    setup: Annotated[tuple[str, ...], _Listed]
    sbatch: SbatchOptions
    srun: Annotated[tuple[Line, ...], _Listed]
    report_sbatch: SbatchOptions
    max_requeues: Count
    stop_after_failures: Positive | None
    stop_diverged: bool | Literal["auto"] = "auto"
    prune: bool | Literal["auto"] = "auto"
    single_allocation: bool
    wait: bool | None
    dry_run: bool

    def __post_init__(self) -> None:
        if self.name == "slurm" and self.timeout_min is None:
            raise ValueError("a Slurm job needs a timeout_min")
        if self.name == "local" and (self.container == "pyxis" or self.dry_run):
            raise ValueError("container=pyxis and dry_run need launcher=slurm")

    def for_short_runs(self) -> "Launcher":
        """Runs that are cut to a few steps have no warm-up, and are not there for their loss."""
        return replace(self, stop_diverged=self.stop_diverged is True, prune=False)


@strict
@dataclass(frozen=True, kw_only=True)
class Tracking:
    project: Line | None = None
    group: Line | None = None
    entity: Line | None = None
    wandb_mode: Literal["offline", "online"] | None = None
    mlflow_uri: Line | None = None

    def __post_init__(self) -> None:
        if re.search(r"[/\\#?%:]", self.project or ""):
            raise ValueError("a project's name has none of / \\ # ? % :")


@strict
@dataclass(frozen=True, kw_only=True)
class Tune:
    max_runs: Positive | None
    max_gpu_hours: AboveZero | None
    steps: Annotated[int, Field(ge=4, le=10**6), Number]  # the first two are never timed
    parallel: Positive
    finalists: Positive
    repeats: Annotated[int, Field(gt=0, le=100), Number] | Literal["auto"]
    seed: Count = 0

    def seeds(self, usual: int) -> int:
        return usual if self.repeats == "auto" else self.repeats


@strict
@dataclass(frozen=True, kw_only=True)
class WorkloadSettings:
    """The `workload` section. `megasweep.Workload` adds how its runs are made."""

    name: str

    is_predicted: ClassVar[bool] = False

    def uses(self) -> Sequence[str]:
        """Return the config keys or sections that apply, such as `parallel.tp` or `model`.

        Any other stays out of the run's id, and rejects the point if the user sets it.
        """
        return ()


class ByKey(dict[str, Any]):
    """Values by config key that the planner adds. No config can give this type."""


@strict
@dataclass(frozen=True, kw_only=True)
class Settings:
    gpus: Sizes
    dtype: Literal["fp32", "bf16", "fp16"]
    impl: Literal["te", "local"]
    parity: bool | Literal["auto"]
    repeats: Positive
    out: Annotated[str, Field(min_length=1)] | None
    image: Line | None
    max_points: Positive
    filter: str | None
    layouts: Literal["all", "fastest", "one"] = "all"
    job_tokens: Tokens | None = None
    skip_oversized: bool
    validate: bool | Literal["auto"]
    rehearse: bool
    rehearsal_ranks: Size | None
    preset: Preset
    workload: InstanceOf[WorkloadSettings]
    parallel: Parallel
    model: Model
    train: Train
    fp8: Fp8
    data: Data
    hardware: Hardware
    launcher: Launcher
    megatron: Megatron
    tune: Tune
    env: dict[str, Scalar | None]
    sharding: dict[str, str | list[str] | None]
    trackers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], Many] = ()
    tracking: Tracking = Tracking()
    late_values: InstanceOf[ByKey] | None = None  # the texts that read a run's own axes or seed
    swept: InstanceOf[ByKey] | None = None  # see `Run.swept`

    def __post_init__(self) -> None:
        if self.image and self.launcher.container == "none":
            raise ValueError("image= needs launcher.container=apptainer or pyxis")
        for name in () if self.workload.is_predicted else ("stop_diverged", "prune"):
            if getattr(self.launcher, name) is True:
                raise ValueError(f"launcher.{name}=true is only for workload=megatron")
        if self.train.seed + self.repeats > _SEED_LIMIT:
            raise ValueError("train.seed + repeats should be 2^31 or less")

    def each_repeat(self) -> Iterator["Settings"]:
        yield self
        for seed in range(self.train.seed + 1, self.train.seed + self.repeats):
            yield replace(self, train=replace(self.train, seed=seed), repeats=1)

    def axis_values(self, axis: str) -> tuple[Any, ...]:
        """Return the values that the config gives for an axis, which may include `auto`."""
        section = {"gpus": self, "micro_batch_size": self.train}.get(axis, self.parallel)
        return getattr(section, setting_name(axis)) or ()

    def with_axes(self, **values: Any) -> "Settings":
        """Return a copy with other tuples of values for these axes."""
        gpus = values.pop("gpus", self.gpus)
        batches = values.pop("micro_batch_size", self.train.micro_batch_size)
        train = replace(self.train, micro_batch_size=batches)
        parallel = replace(self.parallel, **{setting_name(k): v for k, v in values.items()})
        return replace(self, gpus=gpus, train=train, parallel=parallel)

    def pinned_to(self, layout: Layout, axes: Iterable[str] = AXES) -> "Settings":
        """Return a copy in which each of `axes` has only the layout's value."""
        values = {axis: getattr(layout, axis) for axis in axes}
        return self.with_axes(**{k: None if v is None else (v,) for k, v in values.items()})

    def with_trainer_of(self, other: "Settings") -> "Settings":
        """Return these settings with the other's checkout, script and image."""
        if other is self:
            return self
        return replace(
            self, megatron=replace(other.megatron, args=self.megatron.args), image=other.image
        )

    @property
    def trainer(self) -> Trainer:
        return find_trainer(self.megatron.path, self.image, self.megatron.script)

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.model)

    @property
    def gpus_per_node(self) -> int:
        return self.launcher.gpus_per_node or self.hardware.gpus_per_node

    @property
    def emulates_fp8(self) -> bool:
        """Megatron's own layers have no FP8, so on a CPU megasweep rounds their operands."""
        return self.hardware.is_cpu and self.impl == "local" and self.fp8.recipe is not None

    @cached_property
    def te_recipe(self) -> str | None:
        """The FP8 or FP4 recipe that Transformer Engine runs. An emulated one does not count."""
        return None if self.emulates_fp8 else self.fp8.recipe

    @property
    def uses_stand_in_kernels(self) -> bool:
        """Whether Transformer Engine's Python runs over plain torch in place of its kernels."""
        return self.hardware.is_cpu and self.impl == "te"
