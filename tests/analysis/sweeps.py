"""Sweep folders whose logs have known answers."""

import megasweep
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.store.attempts import Record, Status, new_attempt
from megasweep.sweeps.store.folder import SweepFolder
from tests.analysis.texts import memory
from tests.helpers import iteration_line

HOSTILE = "=<script>alert(1)</script> $\\bad{$ | [x](y)"


def sweep(root, *overrides, fails=lambda run: False, ms=None, header=lambda run: ""):
    """By default tp costs 50 ms and 0.01 of loss a rank, and the seed shifts the loss."""
    root.mkdir(parents=True, exist_ok=True)
    folder = SweepFolder(root)
    for run in folder.add(plan(["hardware=h100", *overrides]).manifest).runs:
        attempt = new_attempt(folder.home(run))
        loss = run.settings["train.seed"] + run.tp / 100
        times = [ms(run, n) if ms else 50 * run.tp + run.dp for n in range(1, 21)]
        size = run.settings["train.global_batch_size"]
        lines = [
            iteration_line(n, loss, 1 if fails(run) else t, samples=n * size)
            for n, t in enumerate(times, 1)
        ]
        batch = f"size: {size}"
        peak = memory(0, (1200 if run.fp8 == "none" else 900) / run.tp)
        text = header(run) + "".join(lines).replace("size:     8", batch) + peak + "\n"
        attempt.log.write_text(text + fails(run) * f"OutOfMemoryError: {HOSTILE}\n")
        failure = Record(status=Status.OOM, cause=HOSTILE)
        attempt.write(failure if fails(run) else Record(status=Status.COMPLETED))
    return megasweep.load(root)
