"""Megatron's GPT as five kinds of block, and how many of each a pipeline stage has."""

from collections.abc import Sequence

from megasweep.sweeps.sharding.attention import attention_block
from megasweep.sweeps.sharding.feed_forward import mlp_block, moe_block
from megasweep.sweeps.sharding.parts import Parts
from megasweep.sweeps.sharding.tensors import Operation, Tensor, activation, weight

WORDS = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
LAYER_BLOCKS = ("attention", "mlp", "moe")


def blocks_of(parts: Parts, *, has_stages: bool) -> dict[str, list[Operation]]:
    """A last stage of its own keeps a copy of tied embeddings."""
    model = parts.architecture.model
    has_output_weight = has_stages or model.untie_embeddings_and_output_weights
    blocks = {"embedding": _embedding_block(parts), "attention": attention_block(parts)}
    if not all(model.moe_layers):
        blocks["mlp"] = mlp_block(parts)
    if any(model.moe_layers):
        blocks["moe"] = moe_block(parts)
    return blocks | {"output": _output_block(parts, OUTPUT if has_output_weight else WORDS)}


def block_counts(
    moe_layers: Sequence[bool], stages: Sequence[Sequence[Sequence[int]]]
) -> list[dict[str, int]]:
    """For each pipeline rank, from the layer numbers of its chunks."""
    counts = []
    for stage, chunks in enumerate(stages):
        layers = sum(map(len, chunks))
        moe = sum(moe_layers[layer] for chunk in chunks for layer in chunk)
        ends = {"embedding": int(stage == 0), "output": int(stage == len(stages) - 1)}
        counts.append({"attention": layers, "mlp": layers - moe, "moe": moe, **ends})
    return counts


def _embedding_block(parts: Parts) -> list[Operation]:
    model, hidden = parts.architecture.model, parts.hidden
    tokens = Tensor("tokens", "index", ("batch", "sequence"), (parts.batch, parts.sequence))
    table = weight(WORDS, vocab=parts.architecture.vocab, embed=hidden)
    name, residual = WORDS.removesuffix(".weight"), parts.outside("residual")
    if model.position_embedding_type not in (None, "learned_absolute"):
        return [Operation(name, "lookup", (tokens, table), residual)]
    words = parts.inside("words", activation_embed=hidden)
    places = weight("embedding.position_embeddings.weight", position=model.positions, embed=hidden)
    return [
        Operation(name, "lookup", (tokens, table), words),
        Operation("embedding.position_embeddings", "lookup", (words, places), residual),
    ]


def _output_block(parts: Parts, weight_name: str) -> list[Operation]:
    vocab = parts.architecture.vocab
    norm = parts.norm("decoder.final_layernorm", parts.outside("residual"), "final hidden")
    table = weight(weight_name, vocab=vocab, embed=parts.hidden)
    logits = parts.inside("logits", vocab=vocab)
    losses = activation("losses", batch=parts.batch, sequence=parts.sequence)
    return [
        norm,
        Operation("output_layer", "product", (norm.result, table), logits, regathers=True),
        Operation("cross entropy", "reduction", (logits,), losses),
    ]
