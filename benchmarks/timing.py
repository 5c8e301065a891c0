"""Timing a whole command."""

import subprocess
import sys
import time

MEGASWEEP = [sys.executable, "-m", "megasweep"]


def timed(command: list[str]) -> float:
    began = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return time.perf_counter() - began
