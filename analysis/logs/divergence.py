"""Tell from its steps that a run is lost: its loss blew up or is not finite, or it only skips."""

import itertools
import math
import statistics
from collections import deque

from megasweep.analysis.logs.arguments import Arguments
from megasweep.analysis.logs.launch import Launch, Steps

_TOO_MANY_SKIPS = 10  # in a row; they take a loss scale that once worked down some 500-fold
_TOO_MANY_GAPS = 3  # lines in a row without a loss, which is more than other ranks' text garbles
_SAMPLE = 20  # lines that show the log interval
_HOPELESS_SKIPS = 50  # in a row; they take any loss scale down to 1
# A sound 52B model without a warm-up reaches 3.5 times its first loss, and is back in 13 steps.
_FAR_ABOVE = ((5, 10), (2, 50))  # so many times the untrained loss, for so many steps
_RELAPSE_STEPS = (200, 2000)  # the least and the most, around a tenth of the run
_LEAST_RELAPSE = 1.0  # in nats, since a fine-tuning's loss is small and noisy
_FEWEST_LINES = 3
_SMOOTHED_LINES = 10
_BYTES = 256  # the vocabulary where a log gives none


class BlowUp:
    """Follows a language model's loss, line by line, and tells while it is out of all bounds.

    That is far above an untrained model's loss for a short time, or more than half the way back
    from its best to that loss for a long time. A spike is neither.
    """

    def __init__(self, vocabulary: int | None, train_iters: int | None) -> None:
        self._untrained = math.log(vocabulary or _BYTES)
        self._total = train_iters or 0
        least, most = _RELAPSE_STEPS
        self._patience = (*(n for _, n in _FAR_ABOVE), min(max(self._total // 10, least), most))
        self._recent: deque[float] = deque(maxlen=_SMOOTHED_LINES)
        self._first, self._best = math.nan, math.inf
        # For each bound, the last step below it, and the lines since.
        self._above = [(0, 0)] * len(self._patience)

    @property
    def is_far_above(self) -> bool:
        """Whether the last line was above the highest bound, which a few more steps will judge."""
        return self._above[0][1] > 0

    def see(self, iteration: int, loss: float) -> str | None:
        """Take the next line, and say how the loss has blown up, if it has."""
        if not math.isfinite(loss):
            return None
        if not self._recent:
            self._first, self._untrained = loss, max(self._untrained, loss)
        self._recent.append(loss)
        if len(self._recent) == _SMOOTHED_LINES:
            self._best = min(self._best, sum(self._recent) / _SMOOTHED_LINES)
        relapse = self._best + max((self._untrained - self._best) / 2, _LEAST_RELAPSE)
        bounds = (*(factor * self._untrained for factor, _ in _FAR_ABOVE), relapse)
        self._above = [
            (since, lines + 1) if loss > bound else (iteration, 0)
            for bound, (since, lines) in zip(bounds, self._above, strict=True)
        ]
        for place, (since, lines) in enumerate(self._above):
            # No step is left in which the highest bound could yet turn out to be a spike's.
            ends_there = place == 0 and iteration == self._total
            has_lasted = ends_there or iteration - since >= self._patience[place]
            if has_lasted and lines >= _FEWEST_LINES:
                best = f" and a best of {self._best:.3g}" * (place == len(_FAR_ABOVE))
                return (
                    f"the loss is {loss:.3g} at step {iteration}, after a first loss of "
                    f"{self._first:.3g}{best}, and has been above {bounds[place]:.3g} since step "
                    f"{since + 1}"
                )
        return None


def ended_blown_up(launch: Launch) -> str | None:
    """Say so if a log's loss has blown up and not come back. A program's may be of any kind."""
    steps, vocabulary = launch.steps, vocabulary_in(Arguments(launch.arguments))
    if launch.workload or len(steps) < _FEWEST_LINES:
        return None
    losses = steps["loss"]
    # A sound run ends near its best, and needs no second look.
    if not losses[-1] > min(filter(math.isfinite, losses), default=math.inf) + _LEAST_RELAPSE:
        return None
    rule = BlowUp(vocabulary, launch.train_iters)
    return deque(map(rule.see, map(int, steps["iteration"]), losses), maxlen=1)[0]


def vocabulary_in(arguments: Arguments) -> int | None:
    return arguments.size("padded_vocab_size", "vocab_size")


def stays_not_finite(steps: Steps) -> str | None:
    """Return `divergence`, once neither a garbled line nor a falling loss scale can explain it."""
    last = steps["loss"][-_FEWEST_LINES:]
    if len(last) < _FEWEST_LINES or any(map(math.isfinite, last)):
        return None
    is_sure = _first_nan(steps) is not None or _last_skips(steps)[1] >= _HOPELESS_SKIPS
    return divergence(steps) if is_sure else None


def divergence(steps: Steps) -> str | None:
    """Say how the steps show a run that has diverged, whether or not it has finished."""
    if (index := _first_nan(steps)) is not None:
        kind = "infinite" if math.isinf(steps.value("loss", index)) else "NaN"
        return f"the loss is {kind} at iteration {steps.value('iteration', index):.0f}"
    lines, skipped = _last_skips(steps)
    if skipped < _TOO_MANY_SKIPS or (lines == len(steps) and _scale_is_falling(steps)):
        return None
    which = "all of its" if lines == len(steps) else "its last"
    return f"{which} {skipped} steps were skipped, since their gradients were not finite"


def never_trained(steps: Steps) -> str | None:
    """Say so if a finished run skipped every step. A resumed run may have had only a few left."""
    lines, skipped = _last_skips(steps)
    if not lines or lines < len(steps):
        return None
    if skipped < min(_TOO_MANY_SKIPS, steps.value("iteration", -1)):
        return None
    return (
        "every step was skipped, since its gradients were not finite. With fp16, train for longer "
        "or lower --initial-loss-scale (+megatron.args.initial_loss_scale=65536)"
    )


def _first_nan(steps: Steps) -> int | None:
    """Return the index of the first line with a NaN or infinite loss."""
    suspects = {len(steps) - 1} if steps else set()
    if "nan_iterations" in steps.columns and any(counters := steps["nan_iterations"]):
        suspects |= {index for index, counter in enumerate(counters) if counter > 0}
    if ("loss" in steps.columns or _omits_nans(steps)) and not math.isfinite(sum(steps["loss"])):
        suspects |= {index for index, loss in enumerate(steps["loss"]) if not math.isfinite(loss)}
    return next((index for index in sorted(suspects) if _is_nan(steps, index)), None)


def _is_nan(steps: Steps, index: int) -> bool:
    is_last, skipped = index == len(steps) - 1, steps.value("skipped_iterations", index) > 0
    if steps.value("nan_iterations", index) > 0 and (is_last or not skipped):
        return True
    if not _lacks_loss(steps, index):
        return False
    if math.isinf(steps.value("loss", index)):
        return True
    # One field alone can also be lost to another rank's text, if training then goes on.
    onwards = range(index, index + _TOO_MANY_GAPS)
    return _omits_nans(steps) and (
        is_last
        or not math.isfinite(steps.value("grad_norm", index))
        or all(later < len(steps) and _lacks_loss(steps, later) for later in onwards)
    )


def _omits_nans(steps: Steps) -> bool:
    """Megatron leaves a NaN loss out of its line. A fork's lines may have only other losses."""
    names = steps.columns
    return "skipped_iterations" in names and (
        "loss" in names or not any("_loss" in name for name in names)
    )


def _lacks_loss(steps: Steps, index: int) -> bool:
    """Tell whether a line has no finite loss, though it covers a step that was not skipped."""
    return not (math.isfinite(steps.value("loss", index)) or _only_skips(steps, index))


def _only_skips(steps: Steps, index: int) -> bool:
    """Tell whether every step since the previous line was skipped."""
    skipped = steps.value("skipped_iterations", index)
    if not 0 < skipped < math.inf:
        return False
    iterations = steps["iteration"][max(0, index - _SAMPLE) : index + 1]
    gaps = [later - earlier for earlier, later in itertools.pairwise(iterations)] or [1]
    return skipped >= min(gaps[-1], statistics.median_low(gaps))  # a line may have been lost


def _last_skips(steps: Steps) -> tuple[int, int]:
    """Count the lines at the end that show only skipped steps, and those steps."""
    if len(steps) == 2 and math.isfinite(steps.value("loss", 1)):
        return 0, 0  # from Megatron 0.16, the second line counts the first one's skip again
    start = len(steps)
    while start and _only_skips(steps, start - 1):
        start -= 1
    if start == len(steps) or (len(steps) == 1 and math.isfinite(steps.value("loss", 0))):
        return 0, 0
    first, last = steps.value("iteration", start), steps.value("iteration", -1)
    return len(steps) - start, int(last - first + steps.value("skipped_iterations", start))


def _scale_is_falling(steps: Steps) -> bool:
    """fp16's loss scale starts at 2^32, and steps are skipped until it has come down far enough."""
    scale = steps.value("loss_scale", -1)
    return scale > 1 and (len(steps) == 1 or scale < steps.value("loss_scale", -2))
