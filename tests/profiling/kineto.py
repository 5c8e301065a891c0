"""GPU traces in Kineto's format, with known answers. Times are given in milliseconds."""

import gzip
import itertools
import json

GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"
_EPOCH_US = 1_700_000_000_000_000
_correlations = itertools.count(1)


def event(category, name, start, end, thread=7, **details):
    times = {"ts": _EPOCH_US + 1000 * start, "dur": 1000 * (end - start)}
    where = {"pid": 7, "tid": thread}
    return [{"ph": "X", "cat": category, "name": name, **where, **times, "args": details}]


def step(number, start, end):
    name = f"ProfilerStep#{number}"
    on_the_gpu = event("gpu_user_annotation", name, start + 1, end - 1)
    return event("user_annotation", name, start, end) + on_the_gpu


def kernel(name, start, end, ranks=None, size=None, inside=None, thread=7):
    """A kernel and its launch, which the host makes well before, perhaps `inside` an operator."""
    details = {"correlation": next(_correlations)}
    at = -details["correlation"]
    host = event("cuda_driver", "cuLaunchKernelEx", at + 0.2, at + 0.4, thread, **details)
    host += event("cpu_op", inside, at, at + 0.6, thread) if inside else []
    if ranks:
        details |= {"Process Group Ranks": str(ranks), "Group size": size or len(ranks)}
    return [*event("kernel", name, start, end, 20, **details), *host]


def write_trace(path, *events, rank=0):
    others = [{"ph": "M", "name": "process_name"}, {"ph": "f", "cat": "ac2g", "name": "ac2g"}]
    content = {
        "distributedInfo": {"backend": "nccl", "rank": rank},
        "traceEvents": [*others, *itertools.chain(*events)],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(content).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path
