"""Read a trace of PyTorch's profiler as the spans in which one rank computed or waited.

A trace is Kineto's JSON, whose complete events have a category, a name, and a start and a duration
in microseconds. It can hold gigabytes, so it is streamed.
"""

import bisect
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import ijson

from megasweep.sweeps.files import open_bytes

Event = dict[str, Any]

_STEP = re.compile(r"ProfilerStep#([1-9]\d*)")  # step 0 ends before Megatron's first begins
_RANK_IN_NAME = re.compile(r"rank-(\d+)\.")
# The kernels of NCCL, RCCL, NVSHMEM, DeepEP, and the user buffers of TE's tp_comm_overlap.
_COMMUNICATES = re.compile(r"[nr]ccl|msccl|nvshmem|(deep_|hybrid_|::)ep::|userbuffers")
# NCCL's SendRecv kernel also serves all-to-alls, and in some releases every collective. These are
# the host's operators for those, and the one in which TE's context parallelism sends.
_NO_PIPELINE_SEND = re.compile(r"c10d::(?!send|recv)|nccl:(?!send|recv|coalesced)|AttnFuncWithCP")
_COLLECTIVE_OF = "collective of ranks "  # which megasweep.ranks.profiler writes, on a CPU


class Work(IntEnum):
    """Where spans overlap, the time goes to the first of these."""

    COMPUTE = 0
    COMMUNICATION = 1
    PIPELINE = 2


class Span(NamedTuple):
    start: float
    end: float


@dataclass(frozen=True)
class Stages:
    """How a run's ranks fall into pipeline stages."""

    ranks: int
    count: int
    stride: int  # from a rank to its peer in the next stage

    def of(self, rank: int) -> int:
        return rank // self.stride % self.count

    def are_crossed_by(self, group: list[int], size: int = 0) -> bool:
        """PyTorch lists only some 30 ranks of a large group, so its `size` counts too."""
        return len(set(map(self.of, group))) > 1 or size > self.ranks // self.count


@dataclass
class Timeline:
    steps: dict[int, Span] = field(default_factory=dict)
    # For each kind of work, the start and the end of one span after another.
    spans: "dict[Work, array[float]]" = field(default_factory=lambda: {w: array("d") for w in Work})

    def add(self, work: Work, span: Span) -> None:
        self.spans[work].extend(span)


def rank_of(trace: Path) -> int | None:
    """Before 0.17, Megatron's traces are named after the host and the process."""
    if named := _RANK_IN_NAME.match(trace.name):
        return int(named[1])
    with open_bytes(trace) as file:
        return next(ijson.items(file, "distributedInfo.rank"), None)


def read_timeline(trace: Path, stages: Stages, *, on_gpu: bool) -> Timeline:
    timeline = Timeline()
    reader = _GpuReader(timeline, stages) if on_gpu else _CpuReader(timeline, stages)
    for event in _complete_events(trace):
        span = Span(float(event["ts"]), float(event["ts"] + event["dur"]))
        category = event.get("cat", "").lower()
        # The GPU's copy of an annotation has the same name, and spans only its kernels.
        if category == "user_annotation" and (step := _STEP.fullmatch(event["name"])):
            timeline.steps[int(step[1])] = span
        else:
            reader.see(event, category, span)
    reader.finish()
    return timeline


def _complete_events(trace: Path) -> Iterator[Event]:
    with open_bytes(trace) as file:
        # With use_float, ijson would refuse the 64-bit hash that newer traces give each collective.
        events = ijson.items(file, "traceEvents.item")
        yield from (event for event in events if event.get("ph") == "X")


def _numbers(text: object) -> list[int]:
    return list(map(int, re.findall(r"\d+", str(text))))


class _Cover:
    """Tells whether a moment lies in any of some spans."""

    def __init__(self, spans: list[Span]) -> None:
        self._edges: list[float] = []
        for start, end in sorted(spans):
            if self._edges and start <= self._edges[-1]:
                self._edges[-1] = max(self._edges[-1], end)
            else:
                self._edges += [start, end]

    def __contains__(self, moment: float) -> bool:
        return bisect.bisect_right(self._edges, moment) % 2 == 1


class _GpuReader:
    """Only what ran on the GPU counts. The host's events tell what a SendRecv kernel was for."""

    def __init__(self, timeline: Timeline, stages: Stages) -> None:
        self._timeline, self._stages = timeline, stages
        self._unlabelled: list[tuple[Span, int | None]] = []  # SendRecv, with its correlation id
        self._launches: dict[int | None, tuple[object, float]] = {}  # by that id: thread and time
        self._within_stage: defaultdict[object, list[Span]] = defaultdict(list)  # by thread

    def see(self, event: Event, category: str, span: Span) -> None:
        name, details = event["name"], event.get("args", {})
        if category == "kernel":
            self._see_kernel(name, details, span)
        elif category == "gpu_memset" or (category == "gpu_memcpy" and "DtoD" in name):
            self._timeline.add(Work.COMPUTE, span)
        elif category == "gpu_memcpy" and "PtoP" in name:
            self._timeline.add(Work.COMMUNICATION, span)
        elif category in ("cuda_runtime", "cuda_driver") and "LaunchKernel" in name:
            self._launches[details.get("correlation")] = event["tid"], span.start
        elif category in ("cpu_op", "user_annotation") and _NO_PIPELINE_SEND.match(name):
            self._within_stage[event["tid"]].append(span)

    def _see_kernel(self, name: str, details: Event, span: Span) -> None:
        if not _COMMUNICATES.search(name):
            self._timeline.add(Work.COMPUTE, span)
            return
        group = _numbers(details.get("Process Group Ranks"))
        if self._stages.are_crossed_by(group, details.get("Group size", 0)):
            self._timeline.add(Work.PIPELINE, span)
        elif not group and self._stages.count > 1 and "SendRecv" in name:
            self._unlabelled.append((span, details.get("correlation")))
        else:
            self._timeline.add(Work.COMMUNICATION, span)

    def finish(self) -> None:
        """Batched sends have no group in the trace, and neither has any kernel of an old torch."""
        covers = {thread: _Cover(spans) for thread, spans in self._within_stage.items()}
        for span, correlation in self._unlabelled:
            thread, launched = self._launches.get(correlation, (None, 0))
            is_within = thread is None or launched in covers.get(thread, ())
            self._timeline.add(Work.COMMUNICATION if is_within else Work.PIPELINE, span)


class _CpuReader:
    """ATen's operators are the computing. Autograd's functions are not, since they also wait."""

    def __init__(self, timeline: Timeline, stages: Stages) -> None:
        self._timeline, self._stages = timeline, stages
        self._collectives: list[Span] = []
        self._labelled: list[Span] = []
        self._sends: list[Span] = []
        self._within_stage: list[Span] = []

    def see(self, event: Event, category: str, span: Span) -> None:
        name = event["name"]
        if name.startswith("aten::"):
            if event["tid"] == event["pid"]:  # gloo's own threads copy tensors too
                self._timeline.add(Work.COMPUTE, span)
        elif name.startswith(("gloo:send", "gloo:recv", "c10d::send", "c10d::recv")):
            self._sends.append(span)
        elif name.startswith(("gloo:", "c10d::")):
            self._collectives.append(span)
        elif name.startswith(_COLLECTIVE_OF):
            self._labelled.append(span)
            if self._stages.are_crossed_by(group := _numbers(name)):
                self._timeline.add(Work.PIPELINE, span)
            elif len(group) > 1:
                self._timeline.add(Work.COMMUNICATION, span)
        elif _NO_PIPELINE_SEND.match(name):
            self._within_stage.append(span)

    def finish(self) -> None:
        labelled, within_stage = _Cover(self._labelled), _Cover(self._within_stage)
        for span in self._collectives:
            if span.start not in labelled:
                self._timeline.add(Work.COMMUNICATION, span)
        for span in self._sends:
            is_within = self._stages.count == 1 or span.start in within_stage
            self._timeline.add(Work.COMMUNICATION if is_within else Work.PIPELINE, span)
