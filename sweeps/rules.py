"""Why a point cannot run. Each rule returns its reason, with the arithmetic, or None."""

import math
from collections.abc import Callable

from megasweep.sweeps.datasets import read_blend
from megasweep.sweeps.errors import either
from megasweep.sweeps.grid import divisors
from megasweep.sweeps.settings import Layout, Settings

# From Transformer Engine's source: the lowest compute capability, and the first one too high.
_CAPABILITIES = {
    "delayed": (8.9, math.inf),
    "tensorwise": (8.9, math.inf),
    "blockwise": (9.0, math.inf),
    "mxfp8": (10.0, 12.0),
    "nvfp4": (10.0, math.inf),
}
_BLOCK_RECIPES = ("mxfp8", "nvfp4")
_EMULATED_RECIPES = ("delayed", "tensorwise")


def mesh_fills_gpus(s: Settings, at: Layout) -> str | None:
    if at.dp is not None and at.dp * at.tp * at.pp == at.gpus:
        return None
    given = (at.dp or 1) * at.tp * at.pp
    if (
        s.parallel.sizes
        and at.gpus % given == 0
        and "auto" in (*s.parallel.tp, *s.parallel.pp, *(s.parallel.dp or ()))
    ):
        return f"no dp x tp x pp from parallel.sizes={list(s.parallel.sizes)} makes gpus={at.gpus}"
    if at.dp is None:
        sizes = f"tp={at.tp} x pp={at.pp} = {given} does not divide"
    else:
        sizes = f"dp={at.dp} x tp={at.tp} x pp={at.pp} = {given} is not"
    return f"{sizes} gpus={at.gpus}; set gpus={given}, or change the sizes"


def tp_divides_heads(s: Settings, at: Layout) -> str | None:
    heads = s.model.num_attention_heads
    if heads % at.tp == 0:
        return None
    return f"{heads} heads are not divisible by tp={at.tp}; tp can be {either(divisors(heads))}"


def tp_divides_ffn(s: Settings, at: Layout) -> str | None:
    if s.model.ffn % at.tp == 0:
        return None
    return f"ffn_hidden_size={s.model.ffn} is not divisible by tp={at.tp}"


def pp_divides_layers(s: Settings, at: Layout) -> str | None:
    layers = s.model.num_layers
    if layers % at.pp == 0:
        return None
    return f"{layers} layers are not divisible by pp={at.pp}; pp can be {either(divisors(layers))}"


def dp_divides_batch(s: Settings, at: Layout) -> str | None:
    whole, micro = s.train.global_batch_size, s.train.micro_batch_size
    dp = at.dp or 1
    if whole % (micro * dp) == 0:
        return None
    return (
        f"global_batch_size={whole} is not divisible by "
        f"micro_batch_size={micro} x dp={dp} = {micro * dp}"
    )


def sp_needs_tp(s: Settings, at: Layout) -> str | None:
    if at.sp and at.tp == 1:
        return "sequence parallelism (sp) needs tp > 1; at tp=1 Megatron would silently drop it"
    return None


def sp_divides_sequence(s: Settings, at: Layout) -> str | None:
    if at.sp and s.model.seq_length % at.tp:
        return f"with sp, seq_length={s.model.seq_length} must be divisible by tp={at.tp}"
    return None


def fp8_shapes_align(s: Settings, at: Layout) -> str | None:
    """Megatron does not check this, and TE fails in the first step."""
    if s.fp8.recipe is None or s.hardware.is_cpu:
        return None
    tokens, features = (32, 32) if s.fp8.recipe in _BLOCK_RECIPES else (8, 16)
    shapes = [
        ("tokens of a micro-batch", s.model.seq_length * s.train.micro_batch_size, at.sp, tokens),
        ("hidden_size", s.model.hidden_size, True, features),
        ("ffn_hidden_size", s.model.ffn, True, features),
    ]
    misfits = [
        f"{name} on a rank ({size}/{parts}) to be a multiple of {multiple}"
        for name, size, is_split, multiple in shapes
        if size % (parts := at.tp if is_split else 1) == 0 and size // parts % multiple
    ]
    return f"fp8={s.fp8.label} needs {' and '.join(misfits)}" if misfits else None


def heads_divide_hidden(s: Settings) -> str | None:
    hidden, heads = s.model.hidden_size, s.model.num_attention_heads
    if hidden % heads and not s.megatron.args.get("kv_channels"):
        return f"hidden_size={hidden} is not divisible by {heads} heads"
    return None


def positions_cover_sequence(s: Settings) -> str | None:
    if s.model.positions >= s.model.seq_length:
        return None
    return (
        f"seq_length={s.model.seq_length} exceeds the model's {s.model.positions} positions; "
        "raise model.max_position_embeddings"
    )


def lr_decays_downwards(s: Settings) -> str | None:
    if s.train.min_lr > s.train.lr:
        return f"min_lr={s.train.min_lr} is above lr={s.train.lr}"
    return None


def warmup_ends_in_time(s: Settings) -> str | None:
    decay = s.megatron.args.get("lr_decay_iters") or s.train.train_iters
    if isinstance(decay, int) and s.train.lr_warmup_iters >= decay:
        return (
            f"lr_warmup_iters={s.train.lr_warmup_iters} must be below the schedule's {decay} steps"
        )
    return None


def last_step_is_logged(s: Settings) -> str | None:
    if s.train.train_iters % s.train.log_interval == 0:
        return None
    return (
        f"train_iters={s.train.train_iters} is not divisible by "
        f"log_interval={s.train.log_interval}, so the final loss would never be logged"
    )


def validation_has_data(s: Settings) -> str | None:
    _, validation, *_ = [*s.train.split.split(","), "0"]
    if s.data.path and s.train.eval_iters and not float(validation):
        return f"split={s.train.split} leaves nothing to validate on; set train.eval_iters=0"
    return None


def vocabulary_covers_data(s: Settings) -> str | None:
    """With tp, Megatron would train on zeros in place of such tokens, without a word."""
    if s.data.path is None or "tokenizer_type" in s.megatron.args:
        return None
    largest = read_blend(s.data.path).largest_token
    if largest < s.model.vocab_size:
        return None
    return (
        f"the data holds token {largest}, beyond vocab_size={s.model.vocab_size}; "
        "set model.vocab_size to the size of the data's tokenizer"
    )


def te_needs_gpu(s: Settings) -> str | None:
    if s.impl == "te" and s.hardware.is_cpu:
        return "impl=te needs a GPU: Transformer Engine (TE) has no CPU kernels; use impl=local"
    return None


def fp8_needs_te(s: Settings) -> str | None:
    if s.fp8.recipe and s.impl == "local" and not s.hardware.is_cpu:
        return (
            f"fp8={s.fp8.label} needs Transformer Engine (impl=te); "
            "with impl=local Megatron would silently train without FP8"
        )
    return None


def recipe_is_emulated(s: Settings) -> str | None:
    if s.emulates_fp8 and s.fp8.recipe not in _EMULATED_RECIPES:
        return f"fp8={s.fp8.label} needs a GPU; a CPU emulates only hybrid, e4m3 and current"
    return None


def gpu_has_recipe(s: Settings) -> str | None:
    capability = s.hardware.compute_capability
    if s.fp8.recipe is None or capability is None or s.hardware.is_cpu:
        return None
    lowest, too_high = _CAPABILITIES[s.fp8.recipe]
    if lowest <= capability < too_high:
        return None
    needed = f"{lowest} or more" if too_high == math.inf else f"{lowest} to below {too_high}"
    return (
        f"fp8={s.fp8.label} needs compute capability {needed}; {s.hardware.name} has {capability}"
    )


def gpu_has_bf16(s: Settings) -> str | None:
    capability = s.hardware.compute_capability
    if s.dtype == "bf16" and not s.hardware.is_cpu and capability is not None and capability < 8:
        return f"bf16 needs compute capability 8.0 or more; {s.hardware.name} has {capability}"
    return None


LAYOUT_RULES: tuple[Callable[[Settings, Layout], str | None], ...] = (
    mesh_fills_gpus,
    tp_divides_heads,
    tp_divides_ffn,
    pp_divides_layers,
    dp_divides_batch,
    sp_needs_tp,
    sp_divides_sequence,
    fp8_shapes_align,
)
SETTING_RULES: tuple[Callable[[Settings], str | None], ...] = (
    heads_divide_hidden,
    positions_cover_sequence,
    lr_decays_downwards,
    warmup_ends_in_time,
    last_step_is_logged,
    validation_has_data,
    vocabulary_covers_data,
    te_needs_gpu,
    fp8_needs_te,
    recipe_is_emulated,
    gpu_has_recipe,
    gpu_has_bf16,
)


def layout_reasons(settings: Settings, layout: Layout) -> list[str]:
    return [reason for rule in LAYOUT_RULES if (reason := rule(settings, layout))]


def setting_reasons(settings: Settings) -> list[str]:
    return [reason for rule in SETTING_RULES if (reason := rule(settings))]


def decides_layouts(key: str) -> bool:
    """Whether a config key can change which layouts are valid."""
    ignored = key.startswith(("env.", "data.", "train.", "fp8.")) and "batch" not in key
    return not ignored
