import pytest

from megasweep.sweeps import hardware
from megasweep.sweeps.plan import plan

LISTING = """0, GPU-aaaa, 9.0, 81559, NVIDIA H100 80GB HBM3
1, GPU-bbbb, 9.0, 97871, NVIDIA GH200 480GB
2, GPU-cccc, 8.0, 40960, NVIDIA A100-SXM4-40GB
3, GPU-dddd, 8.9, 24564, NVIDIA GeForce RTX 4090
4, GPU-eeee, 12.1, [N/A], NVIDIA GB10
"""


@pytest.fixture(autouse=True)
def five_gpus(monkeypatch):
    monkeypatch.setattr(hardware, "installed_gpus", lambda: hardware.parse_gpus(LISTING))


@pytest.mark.parametrize(
    ("visible", "name", "capability", "memory_gb"),
    [
        ("0,1", "h100", 9.0, 80),
        ("1", "gh200", 9.0, 96),
        ("GPU-cc", "a100_40gb", 8.0, 40),
        ("3", "geforce_rtx_4090", 8.9, 24),
        ("4", "gb10", 12.1, None),
        ("", "cpu", None, None),
        ("-1,0", "cpu", None, None),
    ],
)
def test_the_first_visible_gpu_is_detected(monkeypatch, visible, name, capability, memory_gb):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (found,) = plan([]).hardware
    assert (found.name, found.compute_capability, found.memory_gb) == (name, capability, memory_gb)
