"""Megatron-LM has no MLflow writer, so this copies the scalars that it gives to TensorBoard's."""

import fcntl
import math
import os
import re
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from .. import log
from ..patching import Function, wrap
from . import choices
from .record import TrackedRun

_SEND_EVERY_S = 10
_LONGEST_WAIT_S = 30  # all ranks wait while this one does
_NOT_IN_A_NAME = re.compile(r"[^/\w.\- ]")


class Copy:
    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # MLflow prefers SQLite, which jobs on many nodes cannot safely share. In a folder, each
        # run writes only files of its own.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        self._run = run
        self._id: str | None = None
        self._last_steps: dict[str, int] = {}
        self._unsent: deque[tuple[str, float, int, int]] = deque()
        self._sender = ThreadPoolExecutor(1)  # so that a slow store is not in the step time
        self._sent_at = time.monotonic()
        self._has_warned = False

    def listen_to(self, writer: Any) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        run = self._run
        uri = choices.mlflow_uri(run.tracking, os.environ, run.sweep_dir)
        # Runs that start together would each make the store, and an experiment of the same name.
        with (run.sweep_dir / ".mlflow.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._client = MlflowClient(uri)
            opened = self._earlier_run() or self._new_run()
        self._id, experiment = opened.info.run_id, opened.info.experiment_id
        where = choices.without_login(uri)
        if where.startswith(("http://", "https://")):
            where = f"{where.rstrip('/')}/#/experiments/{experiment}/runs/{self._id}"
        run.note("mlflow", id=opened.info.run_id, where=where)
        self._client.update_run(self._id, status="RUNNING")
        config = {_NOT_IN_A_NAME.sub("_", k): v for k, v in run.tracking["config"].items()}
        params = [Param(k, str(v)) for k, v in config.items() if k not in opened.data.params]
        self._client.log_batch(self._id, params=params)
        self._last_steps = {metric.key: metric.step for metric in opened.data.to_proto().metrics}
        wrap(writer, "add_scalar", self._add_scalar)

    def _earlier_run(self) -> Any:
        """Return None too if that run has been deleted, or is in another store."""
        from mlflow import MlflowException

        if not (earlier := self._run.earlier_id("mlflow")):
            return None
        try:
            found = self._client.get_run(earlier)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Any:
        tracking, client = self._run.tracking, self._client
        known = client.get_experiment_by_name(name := tracking["mlflow_experiment"])
        experiment = known.experiment_id if known else client.create_experiment(name)
        tags = {"group": tracking["group"]}
        return client.create_run(experiment, run_name=tracking["name"], tags=tags)

    def _add_scalar(
        self,
        add: Function,
        tag: str,
        scalar_value: Any,
        global_step: Any = 0,
        *rest: Any,
        **more: Any,
    ) -> None:
        add(tag, scalar_value, global_step, *rest, **more)
        key, step = _NOT_IN_A_NAME.sub("_", tag), int(global_step or 0)
        # As in W&B, a step that an earlier attempt sent stays. The test loss is left out in the
        # same way, since Megatron writes it under the validation's tag and step.
        if tag.endswith(" vs samples") or step <= self._last_steps.get(key, -math.inf):
            return
        self._last_steps[key] = step
        self._unsent.append((key, float(scalar_value), int(1000 * time.time()), step))
        if time.monotonic() > self._sent_at + _SEND_EVERY_S:
            self._sent_at = time.monotonic()
            self._sender.submit(self._send)

    def _send(self, status: str | None = None) -> None:
        """A store that is down must not end the training. What is unsent goes with the next."""
        from mlflow.entities import Metric

        batch = [self._unsent.popleft() for _ in range(len(self._unsent))]
        try:
            self._client.log_batch(self._id, metrics=[Metric(*point) for point in batch])
            batch = []
            if status:
                self._client.set_terminated(self._id, status)
        except Exception as error:
            self._unsent.extendleft(reversed(batch))
            if status or not self._has_warned:
                log.say(f"MLflow did not take the latest steps ({type(error).__name__})")
            self._has_warned = True

    def flush(self, status: str | None = None) -> None:
        if self._id:
            wait([self._sender.submit(self._send, status)], _LONGEST_WAIT_S)

    def finish(self, *, has_failed: bool) -> None:
        self.flush("FAILED" if has_failed else "FINISHED")
