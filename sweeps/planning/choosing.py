"""`layouts=fastest` and `layouts=one`: keep only the layout that is predicted to be the best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from megasweep.sweeps.errors import only_for_megatron
from megasweep.sweeps.files import user_path
from megasweep.sweeps.prediction.predicted import FITS_ORDER, Predictions
from megasweep.sweeps.spec.layout import AXES, Layout
from megasweep.sweeps.spec.schedule import job_steps
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.store.attempts import Status, did_not_fit
from megasweep.sweeps.store.folder import SweepFolder

_START_UP_S = 120  # every GPU is paid for meanwhile, so a short run gets few
_EXTRA_COST = 1.1  # more GPUs are worth this many times the least GPU-hours

IdOf = Callable[[int, Layout], str]  # a run's id, from its point's position and its layout


class _Candidate(NamedTuple):
    point: int
    layout: Layout
    fits: int  # lower is surer
    peak_gib: float
    seconds: float | None  # of the whole job; None where no time is predicted


def chosen_layouts(
    points: Sequence[tuple[Settings, list[Layout]]], predictions: Predictions, id_of: IdOf
) -> list[list[Layout]]:
    """Return what stays of each point's valid layouts."""
    kept = [valid if s.layouts == "all" else [] for s, valid in points]
    rivals: dict[tuple[str, int | None], list[_Candidate]] = {}
    for n, (s, valid) in enumerate(points):
        if s.layouts != "all":
            training = training_key(s)
            for one in _candidates(n, s, valid, predictions):
                gpus = one.layout.gpus if s.layouts == "fastest" else None
                rivals.setdefault((training, gpus), []).append(one)
    if rivals:
        folder = _EarlierRuns(points[0][0].out, id_of)
        for best in (_best(folder.narrowed(own)) for own in rivals.values()):
            kept[best.point].append(best.layout)
    return kept


def training_key(s: Settings) -> str:
    """Return a key that points share if they differ only in their axes, as `gpus=8,16` makes."""
    return repr(replace(s.with_axes(**dict.fromkeys(AXES, ()), sizes=None), filter=None))


def _candidates(
    point: int, s: Settings, valid: list[Layout], predictions: Predictions
) -> Iterator[_Candidate]:
    if not s.workload.is_predicted:
        raise only_for_megatron(f"layouts={s.layouts}", s.workload.name)
    steps = job_steps(s)
    predict = predictions.remembered(s)
    for layout in valid:
        found = predict(layout)
        seconds = None if s.hardware.is_cpu or not found.time else steps * found.time.total
        yield _Candidate(point, layout, FITS_ORDER[found.fits], found.peak_gib, seconds)


def _best(candidates: list[_Candidate]) -> _Candidate:
    """Ties go to the simplest layout, so the order of the values cannot change the choice."""
    surest = min(one.fits for one in candidates)
    left = sorted((one for one in candidates if one.fits == surest), key=_simplicity)
    if surest == FITS_ORDER["no"]:  # the plan then shows how far the nearest is from fitting
        return min(left, key=lambda one: one.peak_gib)
    if left[0].seconds is None:
        return left[0]

    def gpu_seconds(one: _Candidate) -> float:
        return one.layout.gpus * (_START_UP_S + (one.seconds or 0))

    most = _EXTRA_COST * min(map(gpu_seconds, left))
    return min((one for one in left if gpu_seconds(one) <= most), key=lambda one: one.seconds or 0)


def _simplicity(one: _Candidate) -> tuple[object, ...]:
    """The fewest ranks and the least splitting, and then the largest micro-batch."""
    at = one.layout
    switches = sum(value is True for value in at)
    split = at.tp * at.pp * at.cp * at.ep
    return at.gpus, split, at.recompute != "none", -at.micro_batch_size, switches, repr(at)


class _EarlierRuns:
    """The sweep folder's runs, which outweigh a prediction that has changed since."""

    def __init__(self, out: str | None, id_of: IdOf) -> None:
        self._folder, self._id_of = SweepFolder(user_path(out or ".")), id_of
        runs = self._folder.read().runs if out and self._folder.exists() else []
        self._runs, self._layouts = {run.id: run for run in runs}, {run.layout for run in runs}

    def narrowed(self, candidates: list[_Candidate]) -> list[_Candidate]:
        """Keep what has been launched. After running out of memory, keep what needs less."""
        completed, launched, too_large = [], [], []
        for one in candidates:
            is_known = one.layout in self._layouts
            if is_known and (run := self._runs.get(self._id_of(one.point, one.layout))):
                state = self._folder.state(run)
                if state.status == Status.COMPLETED:
                    completed.append(one)
                elif state.status == Status.SKIPPED:
                    continue
                elif did_not_fit(state.status, state.record.cause):
                    too_large.append(one.peak_gib)
                else:
                    launched.append(one)
        smaller = [one for one in candidates if too_large and one.peak_gib < min(too_large)]
        return completed or launched or smaller or candidates
