from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megasweep.analysis.traces.kineto import Stages, read_timeline
from megasweep.analysis.traces.step_parts import measured_parts
from tests.profiling.kineto import ALL_REDUCE, GEMM, SEND_RECV, event, kernel, step, write_trace

TWO_STAGES = Stages(ranks=128, count=2, stride=64)


def parts(*events, stages=TWO_STAGES):
    trace = write_trace(Path("rank-0.json.gz"), *events)
    return measured_parts(read_timeline(trace, stages, on_gpu=True))


def test_overlapped_communication_counts_once_and_annotations_not_at_all():
    assert parts(
        step(5, 0, 100),
        kernel(GEMM, -10, 40),
        kernel(GEMM, 30, 50),  # on another stream
        kernel(ALL_REDUCE, 45, 60, ranks=[0, 1]),
        kernel(SEND_RECV, 20, 80),  # a receive that was posted early
        event("gpu_user_annotation", "nccl:all_reduce", 45, 95),
        event("cuda_sync", "Stream Sync", 80, 100),
        event("cpu_op", "aten::mm", 80, 100),
        event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 80, 85),
        event("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 98, 120),
    ) == (100, 52, 10, 20, 18)


@pytest.mark.parametrize(
    ("name", "about", "part"),
    [
        (SEND_RECV, {}, "bubble_ms"),
        (SEND_RECV, {"inside": "c10d::recv_"}, "bubble_ms"),
        (SEND_RECV, {"ranks": [0, 64]}, "bubble_ms"),
        (SEND_RECV, {"ranks": [0, 1]}, "communication_ms"),
        (SEND_RECV, {"inside": "c10d::alltoall_base_"}, "communication_ms"),
        (SEND_RECV, {"inside": "c10d::allreduce_"}, "communication_ms"),  # as some NCCLs name it
        (SEND_RECV, {"inside": "AttnFuncWithCPAndKVP2PBackward", "thread": 9}, "communication_ms"),
        (ALL_REDUCE, {}, "communication_ms"),
        (ALL_REDUCE, {"ranks": [0, 64]}, "bubble_ms"),
        (ALL_REDUCE, {"ranks": list(range(30)), "size": 64}, "communication_ms"),
        (ALL_REDUCE, {"ranks": list(range(30)), "size": 128}, "bubble_ms"),
        ("void deep_ep::intranode::dispatch<8, 768>(int4*)", {}, "communication_ms"),
        ("void userbuffers_fp16_sum_inplace_gpu_mc_rs<8>(int)", {}, "communication_ms"),
        ("void at::native::reduce_kernel<512, 1>(float)", {}, "compute_ms"),
    ],
)
def test_what_a_kernel_counts_as(name, about, part):
    found = parts(step(5, 0, 100), kernel(name, 10, 70, **about), kernel(GEMM, 0, 1))
    assert getattr(found, part) == pytest.approx(60 + (part == "compute_ms"))


def test_without_a_pipeline_nothing_is_bubble():
    events = step(5, 0, 100), kernel(GEMM, 0, 10), kernel(SEND_RECV, 10, 70)
    assert parts(*events, stages=Stages(8, 1, 8)) == (100, 10, 60, 0, 30)


def test_the_median_step_is_divided():
    steps = step(0, -1, 0), step(1, 0, 900), step(2, 900, 1000), step(3, 1000, 1110)
    assert parts(*steps, kernel(GEMM, 0, 1050)) == (110, 50, 0, 0, 60)


def test_a_trace_without_kernels_has_unknown_parts():
    assert parts(step(5, 0, 100), event("cpu_op", "aten::mm", 0, 90)) == (100, *[None] * 4)


_SPANS = st.tuples(st.sampled_from([GEMM, ALL_REDUCE, SEND_RECV]), *[st.integers(-9, 60)] * 2)


@settings(max_examples=40)
@given(st.lists(_SPANS, max_size=12))
def test_each_millisecond_goes_to_one_part(drawn):
    spans = [(GEMM, 0, 1), *((name, min(ends), max(ends)) for name, *ends in drawn)]
    order = [GEMM, ALL_REDUCE, SEND_RECV]
    owners = [
        min((order.index(name) for name, start, end in spans if start <= ms < end), default=3)
        for ms in range(50)
    ]
    found = parts(step(5, 0, 50), *(kernel(*span) for span in spans))
    assert found == pytest.approx((50, *map(owners.count, range(4))))
