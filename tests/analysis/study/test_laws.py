import math
import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks import simulated_ladders
from megasweep.analysis.study.as_json import as_json
from megasweep.analysis.study.reading import study_of
from tests.analysis.study.ladders import (
    AT,
    RATES,
    SIZES,
    TARGET,
    TITLES,
    best_batch,
    best_rate,
    final_losses,
    grid,
    loss_at,
    lowest_loss,
    studied,
    table,
)

MEASURED = os.environ.get("MEGASWEEP_TEST_MEASURED")


def found_in(rows, titles=None, at=TARGET):
    return as_json(study_of([], [table(rows, titles)], [at]))


def assert_true_forecast(found, *, within=0.002):
    (forecast,) = found["forecasts"]
    assert forecast["loss"] == pytest.approx(lowest_loss(*TARGET), rel=within)
    assert forecast["loss_low"] < lowest_loss(*TARGET) < forecast["loss_high"]
    reached = loss_at(*TARGET, forecast["lr"], forecast["global_batch_size"])
    assert reached < 1.0003 * lowest_loss(*TARGET)


@pytest.mark.slow
def test_exact_laws_are_recovered_and_carried_to_a_larger_model():
    found = studied(table(grid()), AT)
    (forecast,), laws = found["forecasts"], found["laws"]
    assert_true_forecast(found, within=1e-4)
    assert forecast["lr"] == pytest.approx(best_rate(*TARGET), rel=0.01)
    assert forecast["global_batch_size"] == pytest.approx(best_batch(*TARGET), rel=0.03)
    assert (forecast["params_factor"], forecast["tokens_factor"]) == (3, 1)
    truth = {"E": 1.7, "A": 400, "alpha": 0.34, "B": 410, "beta": 0.28}
    assert {name: laws["loss"][name] for name in truth} == pytest.approx(truth, rel=0.01)
    exponents = [laws[n][f"{of}_exponent"] for n in TITLES[2:4] for of in ("params", "tokens")]
    assert exponents == pytest.approx([-0.5, 0.2, 0, 0.5], abs=0.005)
    assert len(found["best"]) == 12
    assert found["warnings"] == []
    page = Path(found["report"]).read_text()
    assert page.count("<svg") == 3
    assert "3.00 times the largest size" in page


@pytest.mark.slow
@pytest.mark.skipif(not MEASURED, reason="needs MEGASWEEP_TEST_MEASURED")
def test_chinchillas_published_law():
    law = studied(Path(MEASURED) / "chinchilla.csv")["laws"]["loss"]
    found = law["E"], law["alpha"], law["beta"]
    assert found == pytest.approx((1.817, 0.347, 0.367), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["usual grid", "coarse grid", "three sizes"])
def test_forecasts_hold_with_noise_divergence_and_a_law_that_is_off(kind):
    scores = [simulated_ladders.scores(kind, seed) for seed in range(5)]
    assert max(one["regret"] for one in scores) <= 0.0015
    assert max(one["error"] for one in scores) <= 0.012
    assert np.mean([one["covered"] for one in scores]) >= 0.8
    assert max(one["half_width"] for one in scores) < 0.05


def test_a_coarse_grid_does_not_bend_the_laws():
    found = found_in(grid(rates=RATES[::2], batches=(32, 128, 512, 2048)))
    assert_true_forecast(found)
    for best in found["best"]:
        place = best["params"], best["tokens"]
        assert best["fitted_lr"] == pytest.approx(best_rate(*place), rel=0.02)
        assert best["fitted_loss"] == pytest.approx(lowest_loss(*place), rel=2e-4)


@pytest.mark.parametrize("ending", ["nan", "inf", "diverged", "#NUM!", 227.0, 6.9])
def test_diverged_runs_are_named_and_do_not_bend_the_laws(ending):
    rows = [[*r[:4], ending] if r[2] > 3 * best_rate(*r[:2]) else r for r in grid()]
    found = found_in(rows)
    assert_true_forecast(found)
    lost = sum(row[4] is ending for row in rows)
    assert sum(len(best["diverged"]) for best in found["best"]) == lost
    assert found["warnings"][-1].startswith(f"{lost} settings diverged: lr=")


@pytest.mark.parametrize("place", [0, 5, 9, 11])
@pytest.mark.parametrize("factor", [1.2, 2.5])
def test_one_size_and_budget_that_went_wrong_is_left_out(place, factor):
    rows = final_losses()
    rows[place][2] *= factor
    found = found_in(rows)
    assert found["forecasts"][0]["loss"] == pytest.approx(lowest_loss(*TARGET), rel=1e-3)
    assert found["laws"]["loss"]["left_out"] == 1
    assert any(note.startswith("Left out") for note in found["notes"])


def test_the_interval_widens_with_distance_and_with_a_law_that_misses_the_largest_size():
    def width(rows, at=TARGET):
        (forecast,) = found_in(rows, at=at)["forecasts"]
        return math.log(forecast["loss_high"] / forecast["loss_low"])

    flattening = [[n, d, loss * (1.02 if n == 8e8 else 1)] for n, d, loss in final_losses()]
    assert width(final_losses(), (7e10, 2e12)) > 3 * width(final_losses())
    assert width(flattening) > 3 * width(final_losses())


def test_a_far_forecast_says_that_it_is_a_guess():
    notes = " ".join(found_in(final_losses(), at=(8e10, 7.2e12))["notes"])
    assert "100 times the largest size and 100 times the largest budget" in notes
    assert "a guess" in notes


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (final_losses(sizes=[1e8], ratios=[20]), "1 size and 1 token budget"),
        (final_losses(sizes=[1e8, 2e8]), "2 sizes"),
        (final_losses(sizes=[1e8, 2e8, 4e8], ratios=[20]), "3 sizes and 3 token budgets, in 3"),
        (final_losses(ratios=[20]), "lie on one line"),
        (final_losses(sizes=[1e8], ratios=[10, 20, 40, 80]), "fitted to one size"),
        ([[n, d, 3.0] for n, d, _ in final_losses()], "does not fall with the parameters"),
        ([[n, d, lowest_loss(n, 1e9)] for n, d, _ in final_losses()], "not fall with the tokens"),
        ([[n, d, "nan"] for n, d, _ in final_losses()], "0 sizes"),
    ],
)
def test_a_loss_that_the_data_cannot_determine_is_refused(rows, reason):
    (forecast,) = found_in(rows)["forecasts"]
    assert [forecast[name] for name in ("loss", "loss_low", "loss_high")] == [None] * 3
    assert reason in forecast["refusals"]["loss"]


def test_one_number_of_tokens_for_each_parameter_forecasts_along_that_line():
    found = found_in(grid(ratios=[30]))
    assert_true_forecast(found)
    assert found["laws"]["loss"]["only_along_ladder"]
    assert found["laws"]["loss"]["beta"] is None


def test_a_setting_that_was_not_swept_has_no_law():
    rows = [[n, d, lr, loss] for n, d, lr, _, loss in grid(batches=[256])]
    (forecast,) = found_in(rows, ("params", "tokens", "lr", "loss"))["forecasts"]
    assert forecast["lr"] == pytest.approx(best_rate(*TARGET), rel=0.02)
    assert forecast["global_batch_size"] is None
    assert "not swept" in forecast["refusals"]["global_batch_size"]


@pytest.mark.parametrize(
    ("rates", "edge"), [((1e-5, 3e-5, 1e-4), "highest"), ((0.01, 0.02, 0.04), "lowest")]
)
def test_an_optimum_on_the_edge_is_warned_of_and_gives_no_law(rates, edge):
    found = found_in(grid(rates=rates))
    assert {best["on_edge"]["lr"] for best in found["best"]} == {edge}
    assert "learning rate is on the grid's edge at every size" in found["warnings"][0]
    assert found["forecasts"][0]["lr"] is None
    assert "Widen the grid" in found["refusals"]["lr"]


def test_a_rate_that_diverged_bounds_the_grid():
    rows = [[1e8, 2e9, lr, 64, loss] for lr, loss in ((1e-3, 3.2), (3e-3, 3.1), (1e-2, "nan"))]
    (best,) = found_in(rows)["best"]
    assert (best["lr"], best["on_edge"]) == (3e-3, {})


def test_differences_within_the_seeds_noise_are_ties():
    means = {1e-3: 3.1, 2e-3: 3.0, 4e-3: 3.002, 8e-3: 3.05}
    rows = [
        [1e8, 2e9, lr, 64, mean + shift, seed]
        for lr, mean in means.items()
        for seed, shift in enumerate((-0.005, 0, 0.005))
    ]
    (best,) = found_in(rows, (*TITLES, "seed"))["best"]
    assert (best["lr"], best["loss"]) == (2e-3, pytest.approx(3.0))
    assert [tie["lr"] for tie in best["ties"]] == [4e-3]


def test_the_order_of_the_rows_does_not_matter():
    rows = grid(rates=RATES[::2], batches=(32, 128, 512, 2048))
    assert found_in(rows[::-1]) == found_in(rows)


@pytest.mark.parametrize(("rate", "fate"), [(1.2, "lowered by"), (0.3, "left out of the loss law")])
def test_one_untuned_run_at_the_largest_size_does_not_bend_the_law(rate, fate):
    place = 1.6e9, 4.8e10
    settings = rate * best_rate(*place), 512
    found = found_in([*grid(), [*place, *settings, loss_at(*place, *settings)]])
    assert_true_forecast(found, within=2e-4)
    assert fate in " ".join(found["notes"])


def test_a_size_that_was_swept_at_one_batch_is_corrected_where_the_law_needs_it():
    def tilted(params, tokens, lr, batch):
        """A larger batch bears a higher rate."""
        return loss_at(params, tokens, lr * (best_batch(params, tokens) / batch) ** 0.5, batch)

    rows = [r[:4] for r in grid(SIZES[:3], (10, 40)) if r[0] < 4e8 or r[3] == 1024]
    found = found_in([[*row, tilted(*row)] for row in rows])
    assert_true_forecast(found)
    assert found["laws"]["loss"]["points"] == 6


@pytest.mark.parametrize(
    ("rows", "at"),
    [
        (final_losses(ratios=[30]) + final_losses([1e8], [90]), TARGET),
        ([[n, d, lowest_loss(n, d)] for n in SIZES for d in (5e9, 2e10)], (2.4e9, 5e9)),
        ([[n, d, lowest_loss(n, d)] for n in SIZES for d in (5e9, 2e10)], (2.4e9, 2e10)),
    ],
)
def test_runs_beside_a_line_do_not_take_its_forecast_away(rows, at):
    (forecast,) = found_in(rows, at=at)["forecasts"]
    assert forecast["loss"] == pytest.approx(lowest_loss(*at), rel=0.002)


def test_a_law_that_the_grids_edge_has_narrowed_asks_for_a_wider_grid():
    rows = [row for row in grid() if row[0] == 8e8 or row[2] <= 1e-3]
    assert "Widen the grid" in found_in(rows)["forecasts"][0]["refusals"]["lr"]


def test_a_rate_that_is_far_too_low_has_not_diverged():
    rows = [[1e8, 2e9, lr, 64, loss] for lr, loss in ((1e-6, 9), (3e-3, 3.1), (1e-1, 9))]
    assert [one["lr"] for one in found_in(rows)["best"][0]["diverged"]] == [1e-1]


def test_a_few_runs_over_two_settings_get_a_warning():
    assert "may be far off" in found_in(grid([1e8], [30])[::8])["warnings"][-1]
