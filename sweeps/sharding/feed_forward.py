"""A layer's second half: a dense MLP, or a router with its experts."""

from megasweep.sweeps.sharding.parts import Parts, elementwise
from megasweep.sweeps.sharding.tensors import Operation, Tensor, activation, weight


def mlp_block(parts: Parts) -> list[Operation]:
    norm = parts.norm("pre_mlp_layernorm", parts.outside("residual"), "mlp input")
    mlp = _mlp(parts, "mlp", "mlp", norm.result, parts.architecture.model.ffn)
    return [norm, *mlp, parts.residual_add("mlp_bda", mlp[-1].result, mlp[-1].name)]


def moe_block(parts: Parts) -> list[Operation]:
    model = parts.architecture.model
    experts = model.num_experts or 1
    norm = parts.norm("pre_mlp_layernorm", parts.outside("residual"), "moe input")
    scores = parts.outside("router scores", routes=experts)
    router = parts.linear(
        "mlp.router", norm.result, scores, bias=parts.has_biases, routes=experts, embed=parts.hidden
    )
    operations = [norm, router, *_experts(parts, experts)]
    if width := model.moe_shared_expert_intermediate_size:
        operations += _mlp(parts, "mlp.shared_experts", "shared expert", norm.result, width)
        if parts.architecture.gated_shared_expert:
            output = operations[-1].result
            gate = weight("mlp.shared_experts.gate_weight", latent=1, embed=parts.hidden)
            operations.append(elementwise("gate the shared expert", output, output, gate))
    return [*operations, parts.residual_add("mlp_bda", parts.outside("moe output"), None)]


def _mlp(parts: Parts, home: str, label: str, source: Tensor, width: int) -> list[Operation]:
    rows = width * (1 + parts.architecture.gated_mlp)
    wide, active = (
        parts.inside(f"{label} hidden", mlp=rows),
        parts.inside(f"{label} active", mlp=width),
    )
    output = parts.outside(f"{label} output")
    return [
        parts.linear(
            f"{home}.linear_fc1", source, wide, bias=parts.has_biases, mlp=rows, embed=parts.hidden
        ),
        elementwise(f"{home}.activation_func", active, wide),
        parts.linear(f"{home}.linear_fc2", active, output, embed=parts.hidden, mlp=width),
    ]


def _experts(parts: Parts, experts: int) -> list[Operation]:
    """All experts as one tensor, with tokens spread evenly over them, rounding up."""
    architecture, ranks, hidden = parts.architecture, parts.stage_ranks, parts.hidden
    tokens = parts.sequence * parts.batch
    each = -(-tokens * architecture.model.topk // (experts * ranks)) * ranks
    sizes = {"routes": experts, "routed_tokens": each}
    if architecture.gathers_tokens:  # every expert's rank gets all tokens, and picks its own
        sizes = {"routed_tokens": tokens}
    routed = activation("routed input", **sizes, activation_embed=hidden)
    width = architecture.model.expert_ffn
    rows = width * (1 + architecture.gated_mlp)
    wide = activation("expert hidden", experts=experts, expert_tokens=each, expert_mlp=rows)
    active = activation("expert active", experts=experts, expert_tokens=each, expert_mlp=width)
    output = routed._replace(name="routed output")

    def linear(name: str, source: Tensor, result: Tensor, **matrix: int) -> Operation:
        made = parts.linear(
            f"mlp.experts.{name}", source, result, bias=parts.has_biases, experts=experts, **matrix
        )
        return made._replace(regathers=False)  # the dispatcher gathers, and the result is kept

    return [
        linear("linear_fc1", routed, wide, expert_mlp=rows, embed=hidden),
        elementwise("mlp.experts.activation_func", active, wide),
        linear("linear_fc2", active, output, embed=hidden, expert_mlp=width),
    ]
