"""Tell whether a run is clearly behind its rivals, from the curves in the sweep folder."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megasweep.analysis.logs.arguments import Arguments
from megasweep.sweeps.files import read_json, write_json
from megasweep.sweeps.spec.flag_effects import ARGS, effect_of_setting
from megasweep.sweeps.spec.records import Run, digest

_FILE = "curve.json"
_RUNGS = (0.25, 0.5, 0.75)  # shares of the run
_FIRST_RUNG = 5  # steps
_SMOOTHED_SHARE = 1 / 8
_MOST_POINTS = 256
_MARGIN = 0.02
_SAME_BUDGET = 0.05  # a budget of tokens is rounded to whole steps
# The share of a run's tokens with which a rival has to have done better. A lower learning rate or a
# smaller batch leads early and may lose in the end, so it has to be further ahead.
_HEAD_START, _EARLY_BLOOMERS_HEAD_START = 1 / 2, 1 / 4
_BUDGET_KEYS = ("train.global_batch_size", "train.train_iters", "megatron.args.train_samples")

Points = Sequence[Sequence[float]]  # the samples so far, and the loss


@dataclass(frozen=True, kw_only=True)
class Entrant:
    """What tells a run's rivals: they share its task and budget, and not its training."""

    name: str
    task: str
    training: str
    samples: int
    lr: float
    batch: int

    @classmethod
    def of(cls, run: Run) -> "Entrant":
        effects = {k: effect_of_setting(k) for k in run.settings if k != "train.seed"}
        effects |= {key: "training" for key in _BUDGET_KEYS if key in effects}
        task = {k: run.settings[k] for k, effect in effects.items() if effect in ("model", "data")}
        training = {k: run.settings[k] for k, e in effects.items() if e in ("training", "unknown")}
        given, batch = Arguments.from_argv(run.argv), run.settings["train.global_batch_size"]
        weights = [run.settings.get(ARGS + flag) for flag in ("load", "pretrained_checkpoint")]
        return cls(
            name=f"run {run.id} (lr={run.settings['train.lr']:g}, batch={batch})",
            task=digest(task, weights),
            training=digest(training),
            samples=given.size("train_samples") or batch * run.settings["train.train_iters"],
            lr=run.settings["train.lr"],
            batch=batch,
        )

    def is_rival_of(self, other: "Entrant") -> bool:
        """Another layout or seed is none: if it does worse, `check` has to see it to the end."""
        has_same_budget = math.isclose(self.samples, other.samples, rel_tol=_SAME_BUDGET)
        return self.task == other.task and has_same_budget and self.training != other.training


def rungs_of(run: Run) -> tuple[int, ...]:
    """Return the steps at which a run is judged. They are logged, and past its warm-up."""
    given, steps = Arguments.from_argv(run.argv), run.settings["train.train_iters"]
    warm_up = max(
        given.size("lr_warmup_iters") or 0,
        (given.real("lr_warmup_fraction") or 0) * (given.size("lr_decay_iters") or steps),
        (given.size("lr_warmup_samples") or 0) / run.settings["train.global_batch_size"],
    )
    every = given.size("log_interval") or 1
    rungs = {every * math.ceil(share * steps / every) for share in _RUNGS}
    return tuple(sorted(n for n in rungs if _FIRST_RUNG <= n < steps and n > warm_up))


def publish(home: Path, entrant: Entrant, points: Points) -> None:
    size = math.ceil(len(points) / _MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    thinned = [(part[-1][0], statistics.fmean(loss for _, loss in part)) for part in parts]
    with suppress(OSError):  # its rivals then only go on for longer
        write_json(home / _FILE, {"entrant": vars(entrant), "points": thinned})


def withdraw(home: Path) -> None:
    """A run that is lost has set no mark for others, however well it began."""
    with suppress(OSError):
        (home / _FILE).unlink()


def how_far_behind(home: Path, own: Entrant, points: Points) -> str | None:
    """Name a rival that had a clearly lower loss with a fraction of this run's tokens."""
    samples = points[-1][0]
    loss, leads = _loss_at(points, samples), []
    for rival, theirs in _leaders(list(_rivals(home, own))):
        blooms_early = rival.lr < own.lr or rival.batch < own.batch
        share = _EARLY_BLOOMERS_HEAD_START if blooms_early else _HEAD_START
        leads.append((_loss_at(theirs, share * samples), rival.name, share))
    best, name, share = min(leads, default=(math.inf, "", 0))
    if loss <= best * (1 + _MARGIN):
        return None
    return (
        f"its loss is {loss:.4g} after {samples / own.samples:.0%} of its tokens, and {name} was "
        f"at {best:.4g} with {share:.0%} as many or fewer"
    )


def _leaders(curves: list[tuple[Entrant, Points]]) -> Iterator[tuple[Entrant, Points]]:
    """Leave out a rival that another has overtaken, since its early lead came to nothing."""
    for rival, points in curves:
        end = points[-1][0]
        as_far = (theirs for _, theirs in curves if theirs[-1][0] >= end * (1 - _SAME_BUDGET))
        if _loss_at(points, end) <= min(_loss_at(theirs, end) for theirs in as_far):
            yield rival, points


def _rivals(home: Path, own: Entrant) -> Iterator[tuple[Entrant, Points]]:
    for file in home.parent.glob(f"*/{_FILE}"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = read_json(file)
            if (rival := Entrant(**content["entrant"])).is_rival_of(own) and content["points"]:
                yield rival, content["points"]


def _loss_at(points: Points, samples: float) -> float:
    """Return the smoothed loss after these samples, or at the curve's end if that comes first."""
    if not (known := [point for point in points if point[0] <= samples]):
        return math.inf
    start = (1 - _SMOOTHED_SHARE) * known[-1][0]
    return statistics.fmean(loss for seen, loss in known if seen > start)
