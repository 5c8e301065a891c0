import re
import subprocess
import sys

import pytest

from megasweep.ranks import megatron_import
from tests.helpers import megatron_env, write


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=120, **options
    )


def test_fusions_are_switched_off_only_where_their_kernels_are_missing(monkeypatch):
    monkeypatch.setattr(megatron_import, "_installed", lambda module: True)
    assert megatron_import.without_missing_kernels(["--bf16"]) == ["--bf16"]
    monkeypatch.setattr(
        megatron_import, "_installed", lambda module: module != "scaled_masked_softmax_cuda"
    )
    assert megatron_import.without_missing_kernels(["--bf16"]) == [
        "--bf16",
        "--no-masked-softmax-fusion",
    ]


def write_resiliency_package(folder, version):
    package = folder / "nvidia_resiliency_ext"
    write(package / "__init__.py", f"__version__ = {version!r}" if version else "")
    names = ("core", "cached_metadata_filesystem_reader", "filesystem_async", "state_dict_saver")
    for name in names:
        write(package / f"checkpointing/async_ckpt/{name}.py", "")


@pytest.mark.slow
def test_a_gpu_rank_loads_no_emulation_and_nothing_of_the_login_node(tmp_path):
    write_resiliency_package(tmp_path, "0.5.0")  # as in some of NGC's images
    result = python(
        "import sys; from megasweep.ranks import pretrain\n"
        "pretrain.import_megatron(pretrain.PARSER.parse_args(['--device', 'cuda']))\n"
        "import torch; from megasweep.ranks import audit, fingerprint, gpt, probe\n"
        "print(torch.cuda.is_available.__module__, *sys.modules)",
        env=megatron_env(),
    )
    owner, *modules = result.stdout.splitlines()[-1].split()
    assert owner == "torch.cuda"
    ours = {
        name for name in modules if re.fullmatch(r"megasweep\.(?!ranks\.fingerprint\.).*", name)
    }
    assert ours - {"megasweep.version", "megasweep.moved_modules"} == {
        f"megasweep.ranks{end}"
        for end in (
            "",
            ".pretrain",
            ".affinity",
            ".audit",
            ".fingerprint",
            ".unsplit_names",
            ".probe",
            ".entry",
            ".log",
            ".node_launcher",
            ".rendezvous",
            ".warm_start",
            ".fixes",
            ".megatron_import",
            ".patching",
            ".gpt",
        )
    }
    assert not {"hydra", "pandas"} & set(modules)


def test_a_warm_job_has_its_clients_arguments_environment_output_and_exit_code(tmp_path):
    result = python(
        "import os, socket, sys; from megasweep.ranks import node_launcher, warm_start\n"
        "assert warm_start.delegate('socket', []) is None\n"
        "listener = socket.create_server('socket', family=socket.AF_UNIX)\n"
        "def job(argv): print(argv, os.environ['WHO']); return 7\n"
        "if os.fork() == 0:\n"
        "    node_launcher.die_with_parent(); os.dup2(2, 1); warm_start.serve(listener, job)\n"
        "os.environ['WHO'] = 'client'\n"
        "sys.exit(warm_start.delegate('socket', ['a b']))"
    )
    assert (result.returncode, result.stdout, result.stderr) == (7, "['a b'] client\n", "")


@pytest.mark.parametrize(
    ("version", "is_hidden"),
    [("0.5.0", True), ("0.6.0.dev33", True), (None, True), ("0.6.0", False)],
)
def test_a_resiliency_package_that_megatron_would_refuse_is_hidden(tmp_path, version, is_hidden):
    """Megatron's own module that checks the version is run alone, which spares importing torch."""
    write_resiliency_package(tmp_path, version)
    check = (
        "import megatron, runpy; from megasweep.ranks import megatron_import; {}\n"
        "file = megatron.__path__[0] + '/core/dist_checkpointing/strategies/nvrx.py'\n"
        "runpy.run_path(file)['has_nvrx_async_support']()"
    )
    assert bool(python(check.format("pass"), env=megatron_env()).returncode) == is_hidden
    fixed = python(
        check.format("megatron_import._hide_old_resiliency_package()"), env=megatron_env()
    )
    assert fixed.returncode == 0, fixed.stderr
    assert ("hiding nvidia-resiliency-ext" in fixed.stdout) == is_hidden
