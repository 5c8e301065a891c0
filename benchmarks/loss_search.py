"""The search for loss against a full grid, both with real Megatron on real text."""

import json
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics

import megasweep

MOST_GAP, MOST_STEPS = 0.005, 1 / 3
SEEDS = 5  # of the search's draws; all runs train on one seed
TOKENS, SEQUENCE = 65536, 32
RATES, BATCHES = [2.5e-4 * 2**n for n in range(10)], (8, 16, 32, 64)
JOB = [
    *("hardware=cpu", "data.path=text", "validate=false", "parity=false", "layouts=one"),
    *("model.num_layers=1", "model.hidden_size=32", "model.vocab_size=256"),
    *("model.position_embedding_type=rope", "model.init_method_std=0.15"),
    *(f"model.seq_length={SEQUENCE}", f"train.tokens={TOKENS}", "train.micro_batch_size=auto"),
    *("train.evals=1", "train.eval_tokens=16384", "train.split=90,10,0"),
    *("+megatron.args.lr_warmup_fraction=0.1", f"train.common_batch_size={BATCHES[-1]}"),
    f"train.global_batch_size={','.join(map(str, BATCHES))}",
]


def command(folder, *arguments):
    words = [sys.executable, "-m", "megasweep", *arguments]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr  # 1 is a grid in which a run diverged
    return done.stdout


def grid(folder):
    """Return the best loss, and the steps and tokens that it took. A diverged run ends early."""
    command(folder, "run", *JOB, f"train.lr={','.join(map(str, RATES))}", "out=grid")
    runs = megasweep.load(folder / "grid").runs
    return runs["val_loss"].min(), runs["last_iteration"].sum(), runs["tokens"].sum()


def search(folder, seed, most_steps):
    """Return the same for the runs that ended before the search had taken `most_steps`."""
    interval = f"train.lr=tag(log,interval({RATES[0]},{RATES[-1]}))"
    search = ["tune", *JOB, interval, f"tune.seed={seed}", f"out=search-{seed}", "--json"]
    runs = []
    while sum(run["steps"] for run in runs) < most_steps:
        runs = json.loads(command(folder, *search, f"tune.max_runs={len(runs) + 5}"))["runs"]
    spent = accumulate(run["steps"] for run in runs)
    within = [run for run, steps in zip(runs, spent, strict=True) if steps <= most_steps]
    samples = (run["steps"] * run["settings"]["train.global_batch_size"] for run in within)
    best = min(run["loss"] for run in within if run["loss"])
    return best, sum(run["steps"] for run in within), SEQUENCE * sum(samples), len(within)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "text.txt").write_text("\n\n".join(topics.values()))
        command(folder, "data", "text.txt", "--tokenizer", "bytes")
        best, steps, tokens = grid(folder)
        print(f"The grid: {len(RATES) * len(BATCHES)} runs, {steps:,} steps, a loss of {best:.4f}")
        gaps = []
        for seed in range(SEEDS):
            loss, own_steps, own_tokens, runs = search(folder, seed, MOST_STEPS * steps)
            gaps.append(loss / best - 1)
            print(
                f"Search {seed}: {gaps[-1]:+.2%} in {runs} runs, with {own_steps / steps:.0%} of "
                f"the grid's steps and {own_tokens / tokens:.0%} of its tokens",
                flush=True,
            )
    return int(max(gaps) > MOST_GAP)


if __name__ == "__main__":
    sys.exit(main())
