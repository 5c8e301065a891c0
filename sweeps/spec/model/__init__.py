"""A model's settings by Megatron's names, and the layers that follow from them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from megasweep.sweeps.spec.fields import AboveZero, Count, Number, Positive, strict
from megasweep.sweeps.spec.model import patterns
from megasweep.sweeps.spec.model.patterns import HybridPattern, Layer
from megasweep.sweeps.spec.records import Run

ATTENTION_BLOCKS = ("attention", "window_attention")
_MLPS = ("mlp", "moe")
_DEFAULT_TOPK = 2
VOCAB_DIVISOR = 128


def _listed(value: object) -> object:
    """Megatron takes a Python expression, and the usual one is `([0]*3+[1]*58)`."""
    is_expression = isinstance(value, str) and not value.isdecimal()
    return patterns.bits(str(value)) if is_expression else value


def _frequency(value: object) -> object:
    """Check a number or an expression. Its text stays as it is, since it is part of a run's id."""
    text = str(list(value)) if isinstance(value, list | tuple) else str(value)
    if text.isdecimal():
        return int(text)
    text = text.replace(" ", "")  # Megatron takes none
    patterns.bits(text)
    return text


def _pair(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _read_by(read: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        read(text)
        return text

    return AfterValidator(check)


_LayerPattern = Annotated[Positive | tuple[Literal[0, 1], ...], BeforeValidator(_listed)]
_Frequency = Annotated[Positive | Annotated[str, Field(strict=True)], BeforeValidator(_frequency)]
_Window = Annotated[str, BeforeValidator(_pair), _read_by(patterns.window_reach)]
_Hybrid = Annotated[str, _read_by(patterns.hybrid_pattern)]
# 40 stays 40 and not 40.0, since a flag's text is part of a run's id.
_Factor = Annotated[Annotated[int, Field(ge=0)] | Annotated[float, Field(ge=0)], Number]


@strict
@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    num_layers: Annotated[int, Field(gt=0, le=patterns.MOST_LAYERS), Number]
    hidden_size: Positive
    num_attention_heads: Positive
    seq_length: Positive
    vocab_size: Positive
    max_position_embeddings: Positive | None = None
    ffn_hidden_size: Positive | None = None
    swiglu: bool = False
    init_method_std: AboveZero = 0.02
    num_query_groups: Positive | None = None
    kv_channels: Positive | None = None
    normalization: Literal["LayerNorm", "RMSNorm"] | None = None
    norm_epsilon: AboveZero | None = None
    position_embedding_type: (
        Literal["learned_absolute", "rope", "yarn", "mrope", "relative", "none"] | None
    ) = None
    rotary_base: Positive | None = None
    untie_embeddings_and_output_weights: bool = False
    disable_bias_linear: bool = False
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    num_experts: Count | None = None
    moe_router_topk: Positive | None = None
    moe_router_pre_softmax: bool = False
    moe_ffn_hidden_size: Positive | None = None
    moe_shared_expert_intermediate_size: Positive | None = None
    moe_layer_freq: _LayerPattern | None = None
    # These two are for a T5 encoder, and Megatron takes neither.
    source: str | None = None
    gated: bool = False
    # Every field from here on is in `VARIANT_FIELDS`.
    multi_latent_attention: bool = False
    q_lora_rank: Positive | None = None
    kv_lora_rank: Positive | None = None
    qk_head_dim: Positive | None = None
    qk_pos_emb_head_dim: Positive | None = None
    v_head_dim: Positive | None = None
    rope_type: Literal["rope", "yarn"] | None = None
    rotary_scaling_factor: _Factor | None = None
    mscale: _Factor | None = None
    mscale_all_dim: _Factor | None = None
    window_size: _Window | None = None
    window_attn_skip_freq: _Frequency | None = None
    softmax_type: Literal["vanilla", "off-by-one", "learnable"] | None = None
    attention_output_gate: bool = False
    qk_l2_norm: bool = False
    quick_geglu: bool = False
    squared_relu: bool = False
    glu_linear_offset: _Factor | None = None
    activation_func_clamp_value: _Factor | None = None
    moe_shared_expert_gate: bool = False
    moe_latent_size: Positive | None = None
    moe_router_score_function: str | None = None
    moe_router_num_groups: Positive | None = None
    moe_router_group_topk: Positive | None = None
    moe_router_topk_scaling_factor: _Factor | None = None
    moe_router_enable_expert_bias: bool = False
    mtp_num_layers: Annotated[int, Field(ge=0, le=patterns.MOST_LAYERS), Number] | None = None
    mtp_use_repeated_layer: bool = False
    experimental_attention_variant: str | None = None
    linear_attention_freq: _Frequency | None = None
    linear_conv_kernel_dim: Positive | None = None
    linear_key_head_dim: Positive | None = None
    linear_value_head_dim: Positive | None = None
    linear_num_key_heads: Positive | None = None
    linear_num_value_heads: Positive | None = None
    hybrid_layer_pattern: _Hybrid | None = None
    hybrid_override_pattern: _Hybrid | None = None
    mamba_state_dim: Positive | None = None
    mamba_head_dim: Positive | None = None
    mamba_num_groups: Positive | None = None
    mamba_num_heads: Positive | None = None

    @property
    def positions(self) -> int:
        return self.max_position_embeddings or self.seq_length

    @property
    def ffn(self) -> int:
        wide = 4 * self.hidden_size
        return self.ffn_hidden_size or (max(wide * 2 // 3 // 64, 1) * 64 if self.swiglu else wide)

    @property
    def query_groups(self) -> int:
        return self.num_query_groups or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def expert_ffn(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn

    @property
    def topk(self) -> int:
        return self.moe_router_topk or _DEFAULT_TOPK

    @property
    def hybrid(self) -> HybridPattern | None:
        text = self.hybrid_layer_pattern or self.hybrid_override_pattern
        return patterns.hybrid_pattern(text) if text else None

    @property
    def layers(self) -> tuple[Layer, ...]:
        """What each of the decoder's layers is made of, without multi-token prediction."""
        return _layers(self)

    @property
    def mtp_depths(self) -> int:
        """How many further tokens are predicted. A hybrid's pattern decides that for itself."""
        hybrid = self.hybrid
        return len(hybrid.mtp) if hybrid else self.mtp_num_layers or 0

    @property
    def mtp_layers(self) -> tuple[Layer, ...]:
        """The layers of one depth of multi-token prediction. A GPT's is built like its last."""
        if not self.mtp_depths:
            return ()
        if hybrid := self.hybrid:
            return _hybrid_layers(self, hybrid.mtp[0])
        last = self.layers[-1]
        return _with_windows(self, [last])  # its layers are numbered from 1 again

    @property
    def block_kinds(self) -> frozenset[str]:
        """The kinds of block in all layers, with those of multi-token prediction."""
        return _block_kinds(self)

    @property
    def window(self) -> int | None:
        """How many tokens a query sees in a `window_attention` block, with its own."""
        reach = patterns.window_reach(self.window_size) if self.window_size else None
        return None if reach is None else reach + 1

    @property
    def moe_layers(self) -> tuple[bool, ...]:
        """For each layer, whether its feed-forward is a mixture of experts."""
        if hybrid := self.hybrid:
            return tuple(letter == "E" for letter in hybrid.letters)
        if not self.num_experts:
            return (False,) * self.num_layers
        if isinstance(self.moe_layer_freq, tuple):
            return tuple(map(bool, self.moe_layer_freq))
        return tuple(layer % (self.moe_layer_freq or 1) == 0 for layer in range(self.num_layers))

    @property
    def has_dense_layers(self) -> bool:
        if text := self.hybrid_layer_pattern or self.hybrid_override_pattern:
            return "-" in text
        return not self.num_experts or not (self.moe_layer_freq is None or all(self.moe_layers))

    @property
    def variant_flags(self) -> dict[str, Any]:
        """The flags that those of `VARIANT_FIELDS` which are set put on the command line."""
        values = vars(self)
        return {k: v for k in VARIANT_FIELDS if (v := values[k]) is not None and v is not False}

    def without(self, *names: str) -> "Model":
        """Return a copy in which these fields are at their defaults."""
        return replace(self, **{name: getattr(Model, name) for name in names}) if names else self

    def without_mtp(self) -> "Model":
        return self.without("mtp_num_layers").with_pattern(lambda text: text.partition("/")[0])

    def without_bars(self) -> "Model":
        """Return the same model for any pipeline. A bar in a hybrid's pattern ends a stage."""
        return self.with_pattern(lambda text: text.replace("|", ""))

    def with_pattern(self, change: Callable[[str], str]) -> "Model":
        """Return a copy with the hybrid's pattern changed, under whichever name it was given."""
        given = {k: v for k, v in self.variant_flags.items() if k.startswith("hybrid_")}
        changed: dict[str, Any] = {name: change(text) for name, text in given.items()}
        return replace(self, **changed) if changed else self

    @property
    def vocab_multiple(self) -> int:
        """A multiple to pad the vocabulary to. Every valid tp divides it, as it does the heads."""
        return math.lcm(VOCAB_DIVISOR, self.num_attention_heads)


_NAMES = [field.name for field in fields(Model)]
# What sets today's models apart from a plain GPT. Older sweeps have these in `megatron.args`.
VARIANT_FIELDS = tuple(_NAMES[_NAMES.index("multi_latent_attention") :])
_MODEL = TypeAdapter(Model)


@functools.lru_cache(maxsize=256)
def _layers(model: Model) -> tuple[Layer, ...]:
    if hybrid := model.hybrid:
        return _hybrid_layers(model, hybrid.letters)
    count = len(model.moe_layers)
    is_linear: tuple[bool, ...] = ()
    if model.experimental_attention_variant == "gated_delta_net" and model.linear_attention_freq:
        is_linear = patterns.all_but_every_nth(model.linear_attention_freq, count)
    layers = [
        Layer("linear_attention" if any(is_linear[n : n + 1]) else "attention", _MLPS[is_moe])
        for n, is_moe in enumerate(model.moe_layers)
    ]
    return _with_windows(model, layers)


def _hybrid_layers(model: Model, letters: str) -> tuple[Layer, ...]:
    return _with_windows(model, [patterns.HYBRID_LAYERS[letter] for letter in letters])


def _with_windows(model: Model, layers: list[Layer]) -> tuple[Layer, ...]:
    """Say which attention layers have the window. A list that is too short is left to a rule."""
    slides: tuple[bool, ...] = (model.window is not None,) * len(layers)
    if model.window and model.window_attn_skip_freq:
        slides = patterns.all_but_every_nth(model.window_attn_skip_freq, len(layers))
    return tuple(
        layer._replace(mixer=ATTENTION_BLOCKS[any(slides[n : n + 1])])
        if layer.mixer in ATTENTION_BLOCKS
        else layer
        for n, layer in enumerate(layers)
    )


@functools.lru_cache(maxsize=256)
def _block_kinds(model: Model) -> frozenset[str]:
    return frozenset(kind for layer in {*model.layers, *model.mtp_layers} for kind in layer.blocks)


def model_of(run: Run) -> Model:
    return model_in(run.settings, run.model)


def model_in(settings: dict[str, Any], name: str) -> Model:
    fields = {k.removeprefix("model."): v for k, v in settings.items() if k.startswith("model.")}
    return _MODEL.validate_python(fields | {"name": name})
