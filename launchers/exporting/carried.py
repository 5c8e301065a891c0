"""Choose the ranks' code that an exported script embeds, as a package called `trainer`."""

import ast
from collections.abc import Iterator
from pathlib import Path

from megasweep.launchers.command.wheel import PIP_OPTIONS, REQUIREMENT
from megasweep.sweeps.spec.records import Run

_RANKS = Path(__file__).parents[2] / "ranks"
INSTALL_WHEEL = f"pip install {REQUIREMENT} {' '.join(PIP_OPTIONS)}"
_MAIN = f"""import shlex
import sys

from trainer.pretrain import main

if __name__ == "__main__":
    try:
        sys.exit(main())
    except ModuleNotFoundError as error:
        if error.name not in ("megatron", "megatron.training") or "--wheel" not in sys.argv:
            raise
        folder = sys.argv[sys.argv.index("--wheel") + 1]
        sys.exit(
            f"{{error}}. Install Megatron's wheel with:\\n"
            f"  {INSTALL_WHEEL} {{shlex.quote(folder)}}"
        )
"""


def carried_files(run: Run) -> dict[str, str]:
    """Return each file's text by its path. `python FOLDER` runs them as one rank."""
    unused = _unused_modules(run)
    sources: dict[Path, str] = {}
    waiting = ["pretrain"]
    while waiting:
        module = _RANKS / f"{(name := waiting.pop())}.py"
        if name in unused or module in sources:
            continue
        for file in [module] if module.exists() else (_RANKS / name).glob("*.py"):
            sources[file] = file.read_text()
            waiting.extend(_top_level_imports(sources[file], len(file.relative_to(_RANKS).parts)))
    package = {f"trainer/{file.relative_to(_RANKS)}": sources[file] for file in sorted(sources)}
    return {"__main__.py": _MAIN, "trainer/__init__.py": "", **package}


def _unused_modules(run: Run) -> set[str]:
    """Return the modules that only options which this run does not give would import."""
    needed = {
        "cpu_device": run.device == "cpu",
        "fp8_emulation": run.emulated_recipe,
        "fp8_scaling": run.emulated_recipe,
        "gpt": not (run.checkout or run.script),
        "profiler": "--use-pytorch-profiler" in run.argv,
        "shared_start": run.flag("--pretrained-checkpoint"),
        "snapshot": False,
        "te_cpu": run.uses_stand_in_kernels,
        "trackers": run.tracking,
    }
    return {name for name, is_needed in needed.items() if not is_needed}


def _top_level_imports(source: str, depth: int) -> Iterator[str]:
    """Yield the modules of `ranks` itself that a file imports, from `depth` levels down."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield from [node.module] if node.module else (alias.name for alias in node.names)
