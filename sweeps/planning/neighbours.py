"""The valid layouts a step away from a run's, from what its sweep folder keeps of it."""

import functools
from dataclasses import replace
from typing import Any

from megasweep.sweeps.config.compose import grids
from megasweep.sweeps.config.config_files import PRIMARY, open_loader
from megasweep.sweeps.config.hydra_state import own_hydra
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.plan import plan_settings
from megasweep.sweeps.planning.points import settings_of
from megasweep.sweeps.spec.flag_effects import args_in
from megasweep.sweeps.spec.hardware import built_in_gpu
from megasweep.sweeps.spec.model import model_of
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.spec.settings import Settings

_AUTO, _USUAL = ("auto",), ("usual",)
_MOVES: list[dict[str, Any]] = [
    {},
    dict.fromkeys(("tp", "pp", "ep"), _AUTO) | {"dp": None, "sp": _USUAL},
    {"micro_batch_size": (1, 2, 4, 8), "recompute": _AUTO},
    {"vpp": _AUTO},
    {"sp": _USUAL, "tp_comm_overlap": _USUAL},
    dict.fromkeys(("distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"), _USUAL),
]


@own_hydra()
def neighbours_of(run: Run) -> list[Run]:
    """Plan them with predictions, the run's own layout among them.

    There are none on a user's own hardware, whose file the folder does not keep.
    """
    if run.program or not run.pred_step_time_s or not built_in_gpu(run.hardware):
        return []
    try:
        own = _settings_of(run)
        return plan_settings(own.with_axes(**move) for move in _MOVES).runs
    except UsageError:  # such as a file that its flags name, on another machine
        return []


def _settings_of(run: Run) -> Settings:
    chosen = {name: getattr(run, name) for name in ("hardware", "dtype", "impl", "fp8")}
    chosen["preset"] = run.settings.get("preset", "none")
    base = _composed(*(f"{group}={name}" for group, name in chosen.items()))
    kept = ("global_batch_size", "attention_dropout", "hidden_dropout")
    return replace(
        base,
        parity=False,
        model=replace(model_of(run), name=run.model),
        train=replace(base.train, **{key: run.settings[f"train.{key}"] for key in kept}),
        hardware=replace(
            base.hardware,
            gpus_per_node=run.gpus_per_node,
            activation_factor=run.activation_factor,
        ),
        megatron=replace(base.megatron, args=args_in(run.settings)),
    ).pinned_to(run.layout)


@functools.cache
def _composed(*overrides: str) -> Settings:
    (grid,) = grids(open_loader(None), PRIMARY, overrides)
    return settings_of(next(iter(grid.points())))
