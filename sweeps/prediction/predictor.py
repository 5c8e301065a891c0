"""Predict the layouts of one job. What several layouts have in common is worked out once."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple, TypeVar

from megasweep.sweeps.layout import Layout
from megasweep.sweeps.prediction import step_time as timing
from megasweep.sweeps.prediction.blocks import Block, blocks_for
from megasweep.sweeps.prediction.memory import Held, StageMemory, held_by, stage_memory
from megasweep.sweeps.prediction.network import Groups, groups_on
from megasweep.sweeps.prediction.pipeline import Stage, all_stages, distinct_stages
from megasweep.sweeps.prediction.step_time import Cost, StepTime
from megasweep.sweeps.prediction.training import Training
from megasweep.sweeps.settings import Hardware
from megasweep.sweeps.sharding.mesh import mesh_of
from megasweep.sweeps.sharding.parameters import Parameters, block_parameters

T = TypeVar("T")
Fits = Literal["yes", "borderline", "no"]

GIB = 2**30
_SAFE_SHARE = 0.85  # leaves room for fragmentation, more communicators and the prediction's error
_UNCHECKED_ERROR = 0.07  # with FP8 or experts, of whose peaks few measurements are published


class Prediction(NamedTuple):
    memory: StageMemory  # of the fullest stage
    fits: Fits | None  # None where the hardware's memory is not known
    time: StepTime | None  # None where its speeds are not

    @property
    def peak_gib(self) -> float:
        return self.memory.total / GIB


def capacity_gib(gpu: Hardware) -> float | None:
    """The most that torch could allocate."""
    return gpu.memory_gb * gpu.usable_memory if gpu.memory_gb else None


def verdict(peak_gib: float, gpu: Hardware, training: Training) -> Fits | None:
    if (capacity := capacity_gib(gpu)) is None:
        return None
    is_less_sure = training.fp8_recipe or training.model.num_experts
    if peak_gib > capacity * (1 + _UNCHECKED_ERROR * bool(is_less_sure)):
        return "borderline" if training.not_modelled else "no"
    return "yes" if peak_gib <= _SAFE_SHARE * capacity else "borderline"


class Predictor:
    """Layouts have to be valid."""

    def __init__(self, training: Training, gpu: Hardware) -> None:
        self.training, self.gpu = training, gpu
        self._known: dict[Hashable, Any] = {}

    def predict(self, at: Layout) -> Prediction:
        blocks, each = self._blocks(at), self._parameters(at)
        stages, gpu = self._stages(at), self.gpu
        memory = max(
            (
                stage_memory(self.training, at, s, blocks, each, held, gpu.activation_factor)
                for s, held in stages
            ),
            key=lambda memory: memory.total,
        )
        fits = verdict(memory.total / GIB, gpu, self.training)
        return Prediction(memory, fits, self.step_time(at) if gpu.has_speeds else None)

    def memory_by_stage(self, at: Layout) -> list[StageMemory]:
        blocks, each = self._blocks(at), self._parameters(at)
        factor = self.gpu.activation_factor
        return [
            stage_memory(self.training, at, stage, blocks, each, held_by(stage, each), factor)
            for stage in all_stages(self.training, at)
        ]

    def step_time(self, at: Layout) -> StepTime:
        groups = self._groups(at)
        costs = self._costs(at, groups)
        stages = [(s, held, timing.stage_cost(s, costs)) for s, held in self._stages(at)]
        return timing.step_time(self.training, at, self.gpu, groups, stages)

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        found: T | None = self._known.get(key)
        if found is None:
            found = self._known[key] = make()
        return found

    def _blocks(self, at: Layout) -> dict[str, Block]:
        return self._once(_block_key(at), lambda: blocks_for(self.training, at))

    def _parameters(self, at: Layout) -> dict[str, Parameters]:
        sizes, has_stages = (at.tp, at.ep, at.etp), at.pp > 1
        return self._once(
            ("parameters", sizes, has_stages),
            lambda: block_parameters(
                self.training.architecture(at.tp), *sizes, has_stages=has_stages
            ),
        )

    def _stages(self, at: Layout) -> list[tuple[Stage, Held]]:
        split = ("stages", at.pp, at.vpp, at.first_stage_layers, at.last_stage_layers)

        def make() -> list[tuple[Stage, Held]]:
            stages = self._once(split, lambda: distinct_stages(self.training, at))
            return [(stage, held_by(stage, self._parameters(at))) for stage in stages]

        return self._once((split, at.tp, at.ep, at.etp), make)

    def _groups(self, at: Layout) -> Groups:
        training, gpu = self.training, self.gpu
        return self._once(
            ("groups", at.gpus, at.tp, at.cp, at.pp, at.ep, at.etp),
            lambda: groups_on(mesh_of(at, training.gpus_per_node, training.args), gpu),
        )

    def _costs(self, at: Layout, groups: Groups) -> dict[str, Cost]:
        training, gpu = self.training, self.gpu
        recomputed = timing.recomputed_layers(training, at)

        def make() -> dict[str, Cost]:
            return {
                kind: timing.block_cost(training, at, gpu, groups, kind, block)
                for kind, block in self._blocks(at).items()
            }

        links = (groups.tp, groups.cp, groups.ep, groups.etp)
        return self._once((_block_key(at), links, recomputed, at.tp_comm_overlap), make)


def _block_key(at: Layout) -> Hashable:
    sizes = (at.tp, at.sp, at.cp, at.ep, at.etp, at.micro_batch_size)
    return "blocks", sizes, at.recompute, at.attention_backend
