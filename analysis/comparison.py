"""Which runs may be compared, and how each differs from its reference."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import pandas as pd

from megasweep.analysis.frames import Results, Row
from megasweep.sweeps.naming import layout_name, variant_name, varying_keys

T = TypeVar("T")
_PRECISION = {"fp32": 0, "bf16": 1, "fp16": 2}
# Settings that make another model, and those that train it otherwise. Megatron's other flags are
# taken for ways of doing the same, which is what the curves then put to the test.
_MODEL = re.compile(
    r"model\.|data\.|train\.global_batch_size|megatron\.args\.(num_experts|num_query_groups"
    r"|group_query_attention|kv_channels|normalization|position_embedding_type|untie_|squared_relu"
    r"|disable_bias|add_qkv_bias|qk_layernorm|multi_latent|mtp_num|window_size|rampup_batch"
    r"|moe_(ffn|router_topk|layer_freq|shared_expert_intermediate))"
)
_TRAINING = re.compile(
    r"parity|train\.(?!micro_batch_size|eval_)|megatron\.args\.(optimizer$|lr_|adam_|sgd_|muon_"
    r"|rotary_|load$|pretrained_|eod_mask|reset_|\w*weight_decay|\w*init_method|\w*loss_coeff)"
)


@dataclass
class ComparedRun:
    row: Row  # of `Results.runs`, with None for what is unknown
    losses: "pd.Series[float]"  # by iteration
    reference: "ComparedRun | None" = None

    @property
    def completed(self) -> bool:
        return bool(self.row["status"] == "completed")

    @property
    def layout(self) -> str:
        sizes = [self.row[key] or "?" for key in ("dp", "tp", "pp")]
        return layout_name(sizes[0], sizes[1], sizes[2], self.row["sp"])

    @property
    def variant(self) -> str:
        row = self.row
        return variant_name(
            row["dtype"] or "?", row["impl"] or "?", row["fp8"], row["fp8_emulated"]
        )

    @property
    def is_reference(self) -> bool:
        return self.reference is self

    @property
    def differences(self) -> "pd.Series[float] | None":
        """The loss less the reference's, at the iterations where both have one."""
        if self.reference is None or self.is_reference:
            return None
        both = (self.losses - self.reference.losses).dropna()
        return None if both.empty else both

    @property
    def largest_gap(self) -> float | None:
        differences = self.differences
        return None if differences is None else float(differences.abs().max())


@dataclass(frozen=True)
class Group:
    """Runs that do the same work in a step on the same hardware, so their times can be ranked."""

    runs: list[ComparedRun]
    differs_by: dict[str, Any]  # what sets it apart from the other groups

    @property
    def ranking(self) -> list[ComparedRun]:
        timed = (run for run in self.runs if run.completed and run.row["step_ms_median"])
        return sorted(timed, key=lambda run: run.row["step_ms_median"])

    @property
    def by_layout(self) -> dict[str, list[ComparedRun]]:
        return grouped(sorted(self.runs, key=_simplicity), lambda run: run.layout)

    @property
    def references(self) -> list[ComparedRun]:
        return [run for run in self.runs if run.is_reference]

    @property
    def largest_gaps(self) -> dict[str, float]:
        """For each precision and implementation."""
        compared = (
            run for run in sorted(self.runs, key=_simplicity) if run.largest_gap is not None
        )
        variants = grouped(compared, lambda run: run.variant)
        return {name: max(r.largest_gap or 0 for r in runs) for name, runs in variants.items()}

    @property
    def caveats(self) -> list[str]:
        """Why these losses would differ even if every layout were right."""
        compared = [run for run in self.runs if run.reference and not run.is_reference]
        found = []
        if any(
            not r.row["start"] or r.row["start"] != r.reference.row["start"]
            for r in compared
            if r.reference
        ):
            found.append("not all runs are known to have started from the same weights")
        dropouts = ("train.attention_dropout", "train.hidden_dropout")
        if any(run.row["settings"].get(key) for run in compared for key in dropouts):
            found.append("dropout is on, and each layout draws its own masks")
        return found


def grouped(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def compare(results: Results) -> list[Group]:
    curves = dict(iter(results.steps.groupby("run_id", sort=False)))
    rows = results.runs.astype(object).where(results.runs.notna(), None).to_dict("records")
    runs = [
        ComparedRun(dict(row), _losses(curves.get(row["run_id"])))  # type: ignore[arg-type]
        for row in rows
    ]
    groups = list(grouped(runs, lambda run: repr(sorted(_work(run.row).items()))).values())
    telling = varying_keys([_work(group[0].row) for group in groups])
    for group in groups:
        for same_training in grouped(group, lambda run: repr(_training(run.row))).values():
            _choose_reference(same_training)
    return [Group(g, {key: _work(g[0].row).get(key) for key in telling}) for g in groups]


def _losses(steps: pd.DataFrame | None) -> "pd.Series[float]":
    if steps is None:
        return pd.Series(dtype="float64")
    return steps.drop_duplicates("iteration", keep="last").set_index("iteration")["loss"]


def _work(row: Row) -> dict[str, Any]:
    settings = row["settings"]
    work = {k: v for k, v in settings.items() if _MODEL.match(k)}
    if "model.hidden_size" not in work:  # a log that does not say what it trained is like no other
        work["source"] = row["source"]
    return work | {"hardware": row["hardware"] or row["device"]}


def _training(row: Row) -> list[tuple[str, Any]]:
    return sorted((key, value) for key, value in row["settings"].items() if _TRAINING.match(key))


def _simplicity(run: ComparedRun) -> tuple[object, ...]:
    """Highest precision first, then Megatron's own layers, then the least splitting."""
    row = run.row
    return (
        row["fp8"] not in (None, "none"),
        _PRECISION.get(row["dtype"], len(_PRECISION)),
        row["impl"] != "local",
        (row["tp"] or 1) * (row["pp"] or 1),
        row["gpus"] or 1,
        row["tp"] or 1,
        bool(row["sp"]),
    )


def _choose_reference(runs: list[ComparedRun]) -> None:
    candidates = [run for run in runs if run.completed and run.losses.notna().any()]
    reference = min(candidates, key=_simplicity, default=None)
    for run in runs:
        run.reference = reference
