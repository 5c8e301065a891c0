"""The bytes that torch has allocated on a rank at its fullest."""

from collections.abc import Mapping
from typing import NamedTuple

from megasweep.sweeps.layout import Layout
from megasweep.sweeps.prediction.blocks import Block
from megasweep.sweeps.prediction.pipeline import Stage, in_flight, recomputed_share
from megasweep.sweeps.prediction.training import Training
from megasweep.sweeps.sharding.gpt import LAYER_BLOCKS
from megasweep.sweeps.sharding.parameters import Parameters

_FP32 = 4
_WORKSPACES = 80 * 2**20  # cuBLAS's, for torch and for TE


class StageMemory(NamedTuple):
    stage: int
    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    buffers: float

    @property
    def total(self) -> float:
        return sum(self[1:])


class Held(NamedTuple):
    """The parameters on a rank."""

    dense: int
    expert: int
    in_layers: int

    def stepped(self, at: Layout) -> float:
        """Those that its optimizer updates."""
        if not at.distributed_optimizer:
            return self.dense + self.expert
        return self.dense / ((at.dp or 1) * at.cp) + self.expert / at.edp


def held_by(stage: Stage, each: Mapping[str, Parameters]) -> Held:
    dense = expert = in_layers = 0
    for kind, count in stage.blocks.items():
        own = each[kind]
        dense += count * own.dense
        expert += count * own.expert
        in_layers += count * (own.dense + own.expert) * (kind in LAYER_BLOCKS)
    return Held(dense, expert, in_layers)


def stage_memory(
    training: Training,
    at: Layout,
    stage: Stage,
    blocks: Mapping[str, Block],
    each: Mapping[str, Parameters],
    held: Held,
    activation_factor: float,
) -> StageMemory:
    saved, scratch = _activations(training, at, stage, blocks)
    logits = blocks["output"].scratch if "output" in stage.blocks else 0
    if "embedding" in stage.blocks:  # its gradient is dense, and comes once the rest is freed
        freed = saved / max(in_flight(training, at, stage.rank) * at.vpp, 1)
        scratch = max(scratch, each["embedding"].dense * training.value_bytes - freed)
    parameters, stepped = held.dense + held.expert, held.stepped(at)
    # The logits are freed before the layers' backward pass begins, so only one of them counts.
    activations = activation_factor * (saved + scratch * (scratch > logits))
    logits *= scratch <= logits
    # 16-bit gradients are widened for the update, by when the activations are gone.
    widened = stepped * _FP32 * (training.gradient_bytes < _FP32)
    if widened > activations + logits and not training.args.get("use_precision_aware_optimizer"):
        activations = logits = 0
    else:
        widened = 0
    return StageMemory(
        stage=stage.rank,
        weights=parameters * training.value_bytes + held.in_layers * _quantized_bytes(training),
        gradients=parameters * training.gradient_bytes + widened,
        optimizer=stepped * training.optimizer_bytes,
        activations=activations,
        logits=logits,
        buffers=_buffers(training, at, stage, blocks, each),
    )


def _quantized_bytes(training: Training) -> float:
    """TE keeps each weight in FP8 and transposed, beside the original unless told otherwise."""
    if training.fp8_recipe is None:
        return 0
    replaces = training.args.get("fp8_param_gather") or training.args.get("fp4_param_gather")
    return 2 * training.operand_bytes - training.value_bytes * bool(replaces)


def _activations(
    training: Training, at: Layout, stage: Stage, blocks: Mapping[str, Block]
) -> tuple[float, float]:
    """What is kept for the backward pass, and the most that one step of that pass adds."""
    layers, saved, scratch = stage.blocks.get("attention", 0), 0.0, 0.0
    for kind in LAYER_BLOCKS:
        if count := stage.blocks.get(kind):
            saved += count * blocks[kind].saved
            scratch = max(scratch, blocks[kind].scratch)
    if share := recomputed_share(training, at, layers):
        is_uniform = training.args.get("recompute_method") != "block"
        together = min(training.number("recompute_num_layers", 1), layers) if is_uniform else 1
        scratch += together * saved / layers
        layer_input = blocks["output"].saved / 2
        saved = (1 - share) * saved + share * layers / together * layer_input
    if "embedding" in stage.blocks:
        saved += blocks["embedding"].saved
    saved *= in_flight(training, at, stage.rank)
    return saved + blocks["output"].saved * ("output" in stage.blocks), scratch


def _buffers(
    training: Training,
    at: Layout,
    stage: Stage,
    blocks: Mapping[str, Block],
    each: Mapping[str, Parameters],
) -> float:
    """Gradients go straight into their buffer; for autograd, TE keeps a dummy of each shape."""
    experts = (training.model.num_experts or 1) / at.ep
    shapes = [each[k].dense + each[k].expert / experts for k in LAYER_BLOCKS if k in stage.blocks]
    (head,) = blocks["output"].products
    is_last = "output" in stage.blocks
    shapes.append(head.inner * head.columns * is_last)
    stand_ins = sum(shapes) if training.impl == "te" else max(shapes)
    gathered = head.rows * head.inner * (at.sp and (is_last or training.impl == "local"))
    in_transit = blocks["output"].saved * (at.pp > 1)  # one micro-batch each way
    return (stand_ins + gathered) * training.value_bytes + in_transit + _WORKSPACES
