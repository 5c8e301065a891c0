"""Planning every layout of a large job, against planning one. Target: at most 4.5 times."""

import json
import subprocess
import sys

from benchmarks.timing import MEGASWEEP, timed

TARGET = 4.5  # about 3 s, where a plan of one run takes 0.7 s
JOBS = (
    "model=llama3_70b gpus=1024 train.global_batch_size=2048",
    "model=qwen3_30b_a3b gpus=256 train.global_batch_size=1024",
)


def quickest(command: list[str]) -> float:
    return min(timed(command) for _ in range(3))


def main() -> int:
    plan = [*MEGASWEEP, "plan", "hardware=h100"]
    one = quickest(plan)
    print(f"one run: {one:.2f} s")
    ratios = []
    for job in JOBS:
        command = [*plan, "parallel=all", *job.split()]
        runs = json.loads(subprocess.check_output([*command, "--json"]))["runs"]
        table, as_json = quickest(command), quickest([*command, "--json"])
        ratios.append(table / one)
        print(f"{job}: {len(runs):,} runs, {table:.2f} s ({ratios[-1]:.1f}x), JSON {as_json:.2f} s")
    print(f"target: {TARGET}x or less")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
