import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.helpers")

from tests.helpers import megasweep  # noqa: E402
from tests.real_ranks import megatron_answer, real_ranks  # noqa: E402, F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

LAYOUTS = ["model=gpt_tiny", "hardware=cpu", "dtype=fp32", "impl=local"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes a whole group: the tests of one share its runs, or the cluster."""
    shared_runs = {"layouts_sweep", "megatron_answer"}
    sharing = {item.path for item in items if shared_runs.intersection(item.fixturenames)}
    for item in items:
        if item.path.parent.name == "slurm":
            group = "slurm"
        elif item.path in sharing:
            group = "shared_runs"
        elif item.get_closest_marker("training") or item.path.parent.name == "launchers":
            group = "own_runs"
        else:
            group = "others"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def layouts_sweep(tmp_path_factory):
    """Five real runs and their start. Tests that add runs to it work on a copy."""
    out = tmp_path_factory.mktemp("layouts") / 'it\'s a "sweep" $HOME $(touch x), 100%j'
    command = ["run", *LAYOUTS, "gpus=1,2", "parallel.sp=auto", f"out={out}"]
    return out, command, megasweep(*command, cwd=out.parent)
