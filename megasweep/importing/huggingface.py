"""Read the architecture in a Hugging Face config.json. Names and defaults are transformers'."""

from typing import Any

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from megasweep.importing.draft import Draft
from megasweep.sweeps.errors import UsageError, either

_LONGEST_SEQUENCE = 8192
_MISTRAL = {"num_key_value_heads": 8, "rms_norm_eps": 1e-6}
_FAMILIES: dict[str, dict[str, Any]] = {  # with what a file means by leaving a key out
    "gpt2": {},
    "llama": {},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "norm_topk_prob": True},
    "qwen2": {"num_key_value_heads": 32},
    "qwen2_moe": {
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
_LLAMA3_SCALING = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}


class _Gpt2(BaseModel):
    n_layer: PositiveInt = 12
    n_embd: PositiveInt = 768
    n_head: PositiveInt = 12
    n_positions: PositiveInt = 1024
    n_inner: PositiveInt | None = None
    vocab_size: PositiveInt = 50257
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    tie_word_embeddings: bool = True
    activation_function: str = "gelu_new"


class _Llama(BaseModel):
    model_type: str
    num_hidden_layers: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    attention_dropout: float = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False
    qkv_bias: bool = True
    tie_word_embeddings: bool = False
    rope_theta: PositiveInt = 10000
    rope_scaling: dict[str, Any] | None = None
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool = False
    num_experts: NonNegativeInt | None = None
    num_local_experts: NonNegativeInt | None = None
    num_experts_per_tok: PositiveInt = 2
    moe_intermediate_size: PositiveInt | None = None
    shared_expert_intermediate_size: NonNegativeInt | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None
    router_aux_loss_coef: float = 0.001


def read_config(draft: Draft, config: dict[str, Any]) -> None:
    if isinstance(text_model := config.get("text_config"), dict):
        draft.notes.append("only the text model is taken")
        config = text_model
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        problem = f"Its model_type is {family}" if family else "It is JSON with no model_type"
        raise UsageError(
            f"{problem}. megasweep reads the config.json of a {either(_FAMILIES)} model; for "
            "another, import the Megatron command that trains it."
        )
    draft.origin = f"the config.json of a {family} model"
    if isinstance(rope := config.get("rope_parameters"), dict):  # transformers 5
        config = {**rope, "rope_scaling": rope} | config
    try:
        if family == "gpt2":
            flags = _gpt2_flags(_Gpt2.model_validate(config), draft)
        else:
            flags = _llama_flags(_Llama.model_validate(_FAMILIES[family] | config), draft)
    except ValidationError as error:
        problems = (f"{detail['loc'][0]}: {detail['msg'].lower()}" for detail in error.errors())
        raise UsageError(f"It is not a whole {family} config ({'; '.join(problems)}).") from None
    draft.flags = {name: value for name, value in flags.items() if value}


def _gpt2_flags(c: _Gpt2, draft: Draft) -> dict[str, Any]:
    if not c.activation_function.startswith("gelu"):
        draft.notes.append(f"activation_function={c.activation_function} becomes GELU")
    return {
        "num_layers": c.n_layer,
        "hidden_size": c.n_embd,
        "ffn_hidden_size": c.n_inner,
        "num_attention_heads": c.n_head,
        "seq_length": c.n_positions,
        "max_position_embeddings": c.n_positions,
        "vocab_size": c.vocab_size,
        "norm_epsilon": c.layer_norm_epsilon,
        "init_method_std": c.initializer_range,
        "untie_embeddings_and_output_weights": not c.tie_word_embeddings,
        "attention_dropout": c.attn_pdrop,
        "hidden_dropout": c.resid_pdrop,
    }


def _llama_flags(c: _Llama, draft: Draft) -> dict[str, Any]:
    length = min(c.max_position_embeddings, _LONGEST_SEQUENCE)
    if length < c.max_position_embeddings:
        draft.notes.append(
            f"model.seq_length is {length}; the model allows up to {c.max_position_embeddings}"
        )
    if c.hidden_act not in ("silu", "swish"):
        draft.notes.append(f"hidden_act={c.hidden_act} becomes SwiGLU")
    if c.attention_bias != c.mlp_bias:
        draft.notes.append(
            "Megatron has biases on all layers or on q, k and v alone, so some differ"
        )
    is_grouped = c.num_key_value_heads not in (None, c.num_attention_heads)
    return {
        "num_layers": c.num_hidden_layers,
        "hidden_size": c.hidden_size,
        "ffn_hidden_size": c.intermediate_size,
        "num_attention_heads": c.num_attention_heads,
        "group_query_attention": is_grouped,
        "num_query_groups": is_grouped and c.num_key_value_heads,
        "kv_channels": c.head_dim != c.hidden_size / c.num_attention_heads and c.head_dim,
        "seq_length": length,
        "max_position_embeddings": c.max_position_embeddings,
        "vocab_size": c.vocab_size,
        "swiglu": True,
        "normalization": "RMSNorm",
        "norm_epsilon": c.rms_norm_eps,
        "init_method_std": c.initializer_range,
        "position_embedding_type": "rope",
        "rotary_base": c.rope_theta,
        "untie_embeddings_and_output_weights": not c.tie_word_embeddings,
        "disable_bias_linear": not c.mlp_bias,
        "add_qkv_bias": c.attention_bias or (c.model_type.startswith("qwen2") and c.qkv_bias),
        "qk_layernorm": c.model_type.startswith("qwen3"),
        "attention_dropout": c.attention_dropout,
        **_rope_scaling(c.rope_scaling or {}, draft),
        **_window(c, length, draft),
        **_experts(c),
    }


def _rope_scaling(scaling: dict[str, Any], draft: Draft) -> dict[str, Any]:
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind == "llama3" and all(scaling.get(k) == v for k, v in _LLAMA3_SCALING.items()):
        return {"use_rope_scaling": True, "rope_scaling_factor": scaling.get("factor")}
    if kind != "default":
        draft.notes.append(f"its {kind} scaling of RoPE is left out")
    return {}


def _window(c: _Llama, length: int, draft: Draft) -> dict[str, Any]:
    if not c.sliding_window or c.sliding_window >= length or c.model_type == "llama":
        return {}
    if not c.model_type.startswith("qwen"):
        return {"window_size": f"{c.sliding_window - 1},0"}  # Megatron counts the earlier tokens
    if c.use_sliding_window:
        draft.notes.append("the sliding window of its later layers is left out")
    return {}


def _experts(c: _Llama) -> dict[str, Any]:
    experts = c.num_local_experts or c.num_experts
    if not experts:
        return {}
    pattern = [
        int((layer + 1) % c.decoder_sparse_step == 0 and layer not in (c.mlp_only_layers or ()))
        for layer in range(min(c.num_hidden_layers, 10_000))
    ]
    return {
        "num_experts": experts,
        "moe_router_topk": c.num_experts_per_tok,
        "moe_ffn_hidden_size": c.moe_intermediate_size,
        "moe_router_pre_softmax": not c.norm_topk_prob,
        "moe_shared_expert_intermediate_size": c.shared_expert_intermediate_size,
        "moe_shared_expert_gate": bool(c.shared_expert_intermediate_size),
        "moe_layer_freq": not all(pattern) and pattern,
        "moe_aux_loss_coeff": c.router_aux_loss_coef,
    }
