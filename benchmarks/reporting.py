"""A report of 1,000 runs of 400 steps. Targets: under 10 MB, and no worse than linear in runs."""

import sys
import tempfile
from pathlib import Path

from benchmarks.generated_logs import write_sweep
from benchmarks.timing import MEGASWEEP, timed

MOST_MB = 10
GRID = ["model=gpt_126m", "hardware=h100", "gpus=2,4", "parallel.pp=1", "fp8=none,hybrid"]


def measure(root: Path, runs: int) -> tuple[float, float]:
    seeds = f"train.seed=range(1,{runs // 10 + 1})"
    assert write_sweep(root, [*GRID, seeds], steps=400) == runs
    first, again = (timed([*MEGASWEEP, "report", str(root)]) for _ in range(2))
    megabytes = (root / "report.html").stat().st_size / 1e6
    print(f"{runs:5,} runs: {first:.1f} s, again {again:.1f} s, {megabytes:.1f} MB")
    return first, megabytes


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        few, _ = measure(Path(scratch, "few"), 100)
        many, megabytes = measure(Path(scratch, "many"), 1000)
    print(f"ten times the runs take {many / few:.1f} times as long (target: 10 or less)")
    return int(megabytes >= MOST_MB or many / few > 10)


if __name__ == "__main__":
    sys.exit(main())
