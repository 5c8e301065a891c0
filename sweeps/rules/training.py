"""Rules for the model, the schedule and the data, which no layout can satisfy or break."""

from itertools import accumulate

from megasweep.sweeps.megatron.command_line import DATA_FLAGS
from megasweep.sweeps.sharding.parameters import count_parameters
from megasweep.sweeps.spec.datasets import read_blend
from megasweep.sweeps.spec.schedule import (
    DEFAULT_BATCH,
    LR_PHASES,
    RAMP,
    STEP_SCHEDULE,
    full_steps,
    is_stepped,
    job_steps,
    steps_and_samples,
)
from megasweep.sweeps.spec.settings import Settings

_MANY_STEPS = 100_000


def heads_divide_hidden(s: Settings) -> str | None:
    hidden, heads = s.model.hidden_size, s.model.num_attention_heads
    if hidden % heads and not s.model.kv_channels:
        return f"hidden_size={hidden} is not divisible by {heads} heads"
    return None


def query_groups_divide_heads(s: Settings) -> str | None:
    heads, groups = s.model.num_attention_heads, s.model.query_groups
    return f"{heads} heads are not divisible by {groups} query groups" if heads % groups else None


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


def budget_has_one_unit(s: Settings) -> str | None:
    given = {"lr_warmup_iters": s.train.lr_warmup_iters, **s.megatron.args}
    unit, other = ("samples", "iters") if given.get("train_samples") else ("iters", "samples")
    mixed = [f"{p}_{unit} in place of {p}_{other}" for p in LR_PHASES if given.get(f"{p}_{other}")]
    return f"train_{unit} needs {' and '.join(mixed)}" if mixed else None


def batch_schedule_is_read(s: Settings) -> str | None:
    args = s.megatron.args
    if not (flags := [flag for flag in (RAMP, STEP_SCHEDULE) if args.get(flag)]):
        return None
    # With train_iters, Megatron sizes the data and the learning rate's schedule for another batch.
    if not isinstance(budget := args.get("train_samples"), int):
        return f"{flags[0]} needs the run's length as megatron.args.train_samples or train.tokens"
    if is_stepped(s) and args.get("decrease_batch_size_if_needed"):
        flags.append("decrease_batch_size_if_needed")
    if len(flags) > 1:
        return f"Megatron cannot combine {' with '.join(flags)}"
    is_blend = s.data.path and len(read_blend(s.data.path).argv) > 1
    if is_blend and (needed := steps_and_samples(s, budget)[1]) > budget:
        return f"a blend of train_samples={budget} runs out within the last step; give {needed}"
    return None


def warmup_ends_in_time(s: Settings) -> str | None:
    args = s.megatron.args
    warmup, samples = args.get("lr_warmup_samples"), args.get("lr_decay_samples")
    samples = samples or args.get("train_samples")
    if isinstance(warmup, int) and isinstance(samples, int) and warmup >= samples:
        return f"lr_warmup_samples={warmup} must be below the schedule's {samples} samples"
    decay = args.get("lr_decay_iters") or s.train.train_iters
    if isinstance(decay, int) and s.train.lr_warmup_iters >= decay:
        return (
            f"lr_warmup_iters={s.train.lr_warmup_iters} must be below the schedule's {decay} steps"
        )
    return None


def warmup_has_one_length(s: Settings) -> str | None:
    args = s.megatron.args
    given = "iters" if s.train.lr_warmup_iters else args.get("lr_warmup_samples") and "samples"
    if given and args.get("lr_warmup_fraction") is not None:
        return (
            f"Megatron cannot combine lr_warmup_{given} with megatron.args.lr_warmup_fraction; "
            "megatron.args.lr_warmup_fraction=null takes that away"
        )
    return None


def budget_tokens(s: Settings) -> int | None:
    """Return the tokens that were asked for, before any rounding to steps."""
    each = s.train.tokens_per_parameter
    return max(round(each * count_parameters(s.model)), 1) if each else s.train.tokens


def budget_is_nearly_kept(s: Settings) -> str | None:
    if not (asked := budget_tokens(s)):
        return None
    if abs(full_steps(s) * s.train.global_batch_size * s.model.seq_length / asked - 1) <= 0.05:
        return None
    return (
        "whole steps miss the budget by over 5%; a smaller batch, train.log_interval, train.evals "
        "or train.common_batch_size comes closer"
    )


def data_covers_budget(s: Settings) -> str | None:
    """Megatron goes over the data again without a word, which bends a ladder's losses."""
    if not (asked := budget_tokens(s)) or any(map(s.megatron.args.get, DATA_FLAGS)):
        return None
    if s.data.path is None:
        is_ladder = s.train.tokens_per_parameter
        return "a loss on mock data means nothing; give data.path" if is_ladder else None
    shares = _split_shares(s)
    if asked > (held := read_blend(s.data.path).tokens * shares[0] / sum(shares)):
        return f"the budget is more than the data's {held:,.0f} tokens for training, so they repeat"
    return None


def decay_follows_budget(s: Settings) -> str | None:
    args = s.megatron.args
    lengths = {"lr_decay_iters": s.train.train_iters, "lr_decay_samples": args.get("train_samples")}
    for flag, length in lengths.items():
        if budget_tokens(s) and args.get(flag) not in (None, length):
            return (
                f"the learning rate decays over {flag}={args[flag]}, and not over the budget; "
                f"megatron.args.{flag}=null makes it follow"
            )
    return None


def batch_divides_common_batch(s: Settings) -> str | None:
    common, batch = s.train.common_batch_size, s.train.global_batch_size
    if common and not (budget_tokens(s) or s.train.eval_tokens):
        return "train.common_batch_size does nothing without a budget in tokens"
    if common and common % batch:
        return (
            f"global_batch_size={batch} does not divide train.common_batch_size={common}, so it "
            "may end at other tokens than the other batch sizes, and be validated on other samples"
        )
    return None


def evaluations_are_as_asked(s: Settings) -> str | None:
    train = s.train
    if train.evals and not train.eval_iters:
        return "train.evals does nothing with train.eval_iters=0"
    if train.evals and (made := train.train_iters // (train.eval_interval or 1)) != train.evals:
        return (
            f"{train.train_iters} steps do not divide into train.evals={train.evals}, "
            f"so there are {made} evaluations"
        )
    return None


def long_job_has_its_batch(s: Settings) -> str | None:
    """The default batch suits a test. A real job's days would come out far too high with it."""
    is_default = s.train.global_batch_size == DEFAULT_BATCH
    if is_default and (budget_tokens(s) or s.job_tokens) and job_steps(s) > _MANY_STEPS:
        return (
            f"the job takes over {_MANY_STEPS:,} steps of train.global_batch_size={DEFAULT_BATCH}, "
            "the default; give its real batch, on which its layout and its days depend"
        )
    return None


def wsd_decay_is_read(s: Settings) -> str | None:
    if s.train.lr_wsd_decay_fraction and s.train.lr_decay_style != "WSD":
        return "train.lr_wsd_decay_fraction does nothing without train.lr_decay_style=WSD"
    return None


def last_step_is_logged(s: Settings) -> str | None:
    if s.train.train_iters % s.train.log_interval == 0:
        return None
    return (
        f"train_iters={s.train.train_iters} is not divisible by "
        f"log_interval={s.train.log_interval}, so the final loss would never be logged"
    )


def data_has_one_source(s: Settings) -> str | None:
    if s.data.path and (flag := next(filter(s.megatron.args.get, DATA_FLAGS), None)):
        return f"data.path cannot be combined with megatron.args.{flag}; give only one"
    return None


def _split_shares(s: Settings) -> list[float]:
    return [float(share) for share in s.train.split.split(",")]


def validation_has_data(s: Settings) -> str | None:
    args = s.megatron.args
    if args.get("train_data_path") and s.train.eval_iters and not args.get("valid_data_path"):
        return "train_data_path needs megatron.args.valid_data_path, or train.eval_iters=0"
    _, validation, *_ = [*_split_shares(s), 0]
    if s.data.path and s.train.eval_iters and not validation:
        return f"split={s.train.split} leaves nothing to validate on; set train.eval_iters=0"
    return None


def every_split_has_a_document(s: Settings) -> str | None:
    """Megatron shares out whole documents, and rounds."""
    if s.data.path is None:
        return None
    documents = read_blend(s.data.path).fewest_documents
    shares = _split_shares(s)
    ends = [round(end * documents) for end in accumulate(share / sum(shares) for share in shares)]
    parts = zip(("training", "validation", "test"), shares, [0, *ends], ends, strict=False)
    for name, share, start, end in parts:
        if share and start == end:
            return (
                f"split={s.train.split} of {documents:,} documents leaves none for {name}, "
                "without which the run fails; use more documents, or another train.split"
            )
    return None


def vocabulary_covers_data(s: Settings) -> str | None:
    """With tp, Megatron would silently train on zeros in place of tokens beyond the vocabulary."""
    if s.data.path is None or "tokenizer_type" in s.megatron.args:
        return None
    largest = read_blend(s.data.path).largest_token
    if largest < s.model.vocab_size:
        return None
    return (
        f"the data holds token {largest}, beyond vocab_size={s.model.vocab_size}; "
        "set model.vocab_size to the size of the data's tokenizer"
    )


def attention_reads_the_mask(s: Settings) -> str | None:
    args = s.megatron.args
    if s.impl == "te" and args.get("reset_attention_mask") and not args.get("spec"):
        return (
            "TE's causal attention ignores the mask of reset_attention_mask, so it still crosses "
            "documents; impl=local obeys it"
        )
    return None
