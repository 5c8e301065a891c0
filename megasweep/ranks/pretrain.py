"""Train with Megatron: `python -m megasweep.ranks.pretrain [OPTIONS] -- MEGATRON_ARGS`.

With `--ranks N` it starts its own ranks. Without, it is one rank under torchrun or srun.
"""

import argparse
import functools
import itertools
import json
import sys
from pathlib import Path

from . import entry, log, megatron_import, node_launcher

PARSER = argparse.ArgumentParser(description=__doc__, parents=[entry.OPTIONS])
PARSER.add_argument("--wheel", help="a folder that holds the megatron-core wheel")
PARSER.add_argument("--te-python", type=Path, help="run this folder's TE on the CPU")
PARSER.add_argument("--probe", action="store_true", help="check the set-up, and do not train")
PARSER.add_argument("--checkout", type=Path, help="run this Megatron-LM's pretrain_gpt.py")
PARSER.add_argument("--script", type=Path, help="run this entry script instead")
PARSER.add_argument("--emulate-fp8", type=json.loads, help="a recipe as JSON; CPU only")
PARSER.add_argument("--torchrun", action="store_true", help="start CPU ranks as those on GPUs")
PARSER.add_argument("--rank-cpus", type=json.loads, help="given to the ranks that torchrun starts")
PARSER.add_argument("--tracking", type=json.loads, help="the trackers and the run's labels")
PARSER.add_argument("--tracking-dirs", type=Path, nargs=2, help="the run's folder and the sweep's")
PARSER.add_argument("megatron_args", nargs="*")


def import_megatron(options: argparse.Namespace) -> None:
    if "megatron.training" in sys.modules:  # this process was forked after the import
        return
    sys.path[:0] = [str(path) for path in (options.checkout, options.wheel) if path]
    flags = itertools.pairwise(options.megatron_args)
    is_built_in = not (options.checkout or options.script)
    if is_built_in and ("--tokenizer-type", "NullTokenizer") in flags:
        # Megatron would spend two seconds a rank importing it, for tokenizers that are not in use.
        sys.modules["transformers"] = None  # type: ignore[assignment]
    # A checkout's other code may need the trackers' libraries as it is imported.
    with entry.fast_imports(), megatron_import.trackers_hidden(is_built_in):
        megatron_import.import_megatron(options.device, options.te_python)


def train(options: argparse.Namespace) -> None:
    """Do the work of one rank."""
    import_megatron(options)
    from . import audit, fingerprint, fixes, probe, pruning

    if options.te_python:
        from . import te_cpu

        te_cpu.choose_gpu(options.megatron_args)
    if options.emulate_fp8:
        from . import fp8_emulation, fp8_scaling

        fp8_emulation.install(fp8_scaling.Recipe(**options.emulate_fp8))
    if log.is_rank_0():
        log.record("trainer", **_about_trainer(options))
    arguments = megatron_import.without_missing_kernels(entry.in_attempt(options.megatron_args))
    arguments = pruning.install(arguments)
    fixes.allow_expert_biases(arguments)
    if has_start := "--pretrained-checkpoint" in arguments:
        from . import shared_start

        shared_start.install()
    fingerprint.install(has_start=has_start or "--finetune" in arguments)
    audit.install()
    if "--use-pytorch-profiler" in arguments:
        from . import profiler

        profiler.install(options.device)
    if options.device == "cpu":
        fixes.resume_dropout_on_cpu()
    if options.probe:
        probe.check(options.device, arguments)
    elif options.tracking:
        from . import trackers

        run_dir, sweep_dir = options.tracking_dirs
        with trackers.tracked(
            options.tracking, run_dir, sweep_dir, lambda: _about_trainer(options)
        ):
            _run_megatron(options, arguments)
    else:
        _run_megatron(options, arguments)


def _about_trainer(options: argparse.Namespace) -> dict[str, object]:
    from . import probe

    versions = probe.versions(options.device, has_stand_ins=bool(options.te_python))
    return {"device": options.device, "emulated_recipe": options.emulate_fp8, **versions}


def _run_megatron(options: argparse.Namespace, arguments: list[str]) -> None:
    if options.checkout or options.script:
        script = options.script or options.checkout / "pretrain_gpt.py"
        sys.path.insert(0, str(script.parent))  # as `python SCRIPT` has it
        sys.argv = [str(script), *arguments]
        # Not runpy: it replaces __main__, which checkpoint helpers import again without our fixes.
        code = compile(script.read_bytes(), str(script), "exec")
        exec(code, {"__name__": "__main__", "__file__": str(script)})
    else:
        from . import fixes, gpt

        # A checkout is left as it is, so that the audit shows what its own jobs would do.
        fixes.sum_latent_position_gradients(arguments)
        sys.argv = ["pretrain_gpt", *arguments]
        gpt.main()


def run(options: argparse.Namespace) -> int:
    """Start this node's ranks, or be one of them."""
    if (options.emulate_fp8 or options.te_python) and options.device != "cpu":
        PARSER.error("--emulate-fp8 and --te-python need --device cpu")
    if options.tracking:
        from . import trackers

        trackers.require_libraries(options.tracking)
    work = functools.partial(train, options)
    if options.rank_cpus is not None:
        node_launcher.run_and_exit(lambda: node_launcher.be_rank(options.rank_cpus, work))
    if options.ranks is None:
        work()
        return 0
    if options.device != "cpu" or options.torchrun:
        return node_launcher.torchrun(options.ranks, options.nodes)
    import_megatron(options)
    return node_launcher.run_ranks(options.ranks, work, options.nodes)


def main() -> int:
    return entry.main(PARSER, sys.argv[1:], import_megatron, run)


if __name__ == "__main__":
    sys.exit(main())
