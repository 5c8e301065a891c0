"""Which curves a supervisor stops, fed line by line as they are logged."""

import math
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest

import megasweep
from megasweep.analysis.logs.reader import read_log
from megasweep.launchers.supervising.loss_watch import LossWatch, Stopping
from megasweep.launchers.supervising.pruning import Entrant, publish
from megasweep.sweeps.store.attempts import new_attempt
from tests.helpers import iteration_line, write

VOCABULARY = 50304
# gpt_tiny at a learning rate of 3, and of 0.3, from which it comes back.
BLOWN = [5.55, 171, 344, 307, 346, 381, 235, 203, 159, 155, 127, 144, 115, 96, 83, 71, 69, 64]
ROUGH = [5.57, 8.45, 11.1, 11.3, 13, 10.5, 9.03, 8.18, 7.69, 7.04, 6.6, 6.33, 5.99, 5.8, 5.7]


def lines(losses, *, first=1, every=1, of=None):
    """A loss of None is a skipped step."""
    steps = range(first, first + every * len(losses), every)
    return [
        iteration_line(n, loss, of=of or steps[-1], skipped=every * (loss is None))
        for n, loss in zip(steps, losses, strict=True)
    ]


def lost(text, vocabulary=VOCABULARY, *, if_diverged=True):
    attempt = new_attempt(Path("run"))
    watch = LossWatch(Stopping(if_diverged=if_diverged, vocabulary=vocabulary), attempt)
    attempt.log.write_text("".join(text))
    for output in text:
        watch.see(output)
    return watch.lost and (watch.lost.status, watch.lost.cause)


def falling(steps):
    return [2.5 + 8.3 / (1 + n / 20) for n in range(steps)]


def test_the_cause_is_the_same_however_late_the_supervisor_looks():
    cause = (
        "the loss is 127 at step 11, after a first loss of 5.55, and has been above 27.8 since "
        "step 2"
    )
    assert lost(lines(BLOWN), 256) == lost(["".join(lines(BLOWN))], 256) == ("diverged", cause)
    assert not lost(lines(BLOWN), 256, if_diverged=False)
    assert not lost(lines(ROUGH), 256)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (lines([10.8, 300, 400, 350]), "at step 4,"),  # too short for the usual patience
        (lines([10.8, *[300] * 9], every=100), "at step 301,"),
        (lines([10.8, *[25] * 99]), "at step 51,"),
        (lines(falling(500) + [7.5] * 500), "at step 700, after a first loss of 10.8 and a best"),
    ],
    ids=["short", "seldom logged", "stuck above its start", "fell back for good"],
)
def test_other_ways_to_diverge(text, said):
    status, cause = lost(text)
    assert status == "diverged"
    assert said in cause


@pytest.mark.parametrize("seed", range(10))
def test_spikes_that_recover_are_left_alone(seed):
    draw, losses = random.Random(seed), falling(1200)
    for start in range(draw.randrange(1, 100), 1100, 300):
        height, decay = draw.choice([(8, 60), (30, 20), (100, 5), (10**4, 1)])
        for n in range(start, 1200):
            losses[n] += height * math.exp((start - n) / decay)
    assert not lost(lines(losses))


def test_a_fine_tuning_is_not_held_to_its_small_first_loss():
    assert not lost(lines([0.05, *[0.9, 1.6] * 200]))


def test_skipped_steps_end_a_run_only_once_no_loss_scale_is_left_to_try():
    assert not lost(lines([None] * 30 + falling(30) + [None] * 20 + falling(30)))
    said = "its last 50 steps were skipped, since their gradients were not finite"
    assert lost(lines(falling(5) + [None] * 90)) == ("nan", said)


def test_a_run_that_goes_on_after_a_nan_is_stopped():
    gone = [iteration_line(n, None, of=99, nan=1) for n in range(6, 9)]
    assert lost(lines(falling(5), of=99) + gone) == ("nan", "the loss is NaN at iteration 6")


@pytest.mark.parametrize(("losses", "is_pruned"), [(BLOWN, False), (ROUGH, True)])
def test_a_run_that_is_blowing_up_is_not_taken_for_one_that_is_behind(losses, is_pruned):
    own = Entrant(name="own", task="", training="own", samples=64, lr=1, batch=8)
    Path("rival").mkdir()
    publish(Path("rival"), replace(own, training="other"), [(1, 3.0)])
    attempt = new_attempt(Path("run"))
    watch = LossWatch(Stopping(if_diverged=True, vocabulary=256, entrant=own, rungs=(5,)), attempt)
    watch.see("".join(lines(losses[:5], of=20)))
    assert bool((attempt.folder / "rung-5").read_text()) == is_pruned


def test_a_resumed_run_is_judged_with_its_earlier_steps():
    assert not lost(lines(BLOWN[:8], of=99), 256)
    assert "at step 11," in lost(lines(BLOWN[5:], first=6, of=99), 256)[1]


def test_a_run_that_resumes_from_another_jobs_checkpoint_is_sound():
    assert not lost(lines([2.4, 2.5, 2.3] * 100, first=5001))


def test_a_plain_log_has_diverged_only_if_it_ends_so():
    write(Path("logs/blown.log"), "".join(lines(BLOWN)))
    write(Path("logs/back.log"), "".join(lines(BLOWN + ROUGH)))
    runs = megasweep.load("logs").runs.set_index("name")
    assert runs["status"].to_dict() == {"back": "completed", "blown": "diverged"}


@pytest.mark.slow
def test_no_published_curve_would_have_been_stopped_as_diverged():
    if not (folder := os.environ.get("MEGASWEEP_TEST_LOGS")):
        pytest.skip("MEGASWEEP_TEST_LOGS is not set")
    launches = [one for log in Path(folder).glob("*.log") for one in read_log(log) if one.steps]
    assert len(launches) > 25
    for launch in launches:
        steps = zip(launch.steps["iteration"], launch.steps["loss"], strict=True)
        total = launch.train_iters or 10**6
        text = [iteration_line(int(n), x, of=total) for n, x in steps if math.isfinite(x)]
        assert not lost(text, None)
        Path("run").rename(f"run-{id(launch)}")
