"""Ask Megatron's own parser, on this machine's CPU, about the flags of any jobs."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from megasweep.launchers.wheel import cache_folder, provide_wheel
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.records import Job

Words = tuple[str, ...]
_TIMEOUT_S = 600
_LINES_SHOWN = 5
_NO_TOKENIZER = ("--tokenizer-type", "NullTokenizer")  # which spares importing transformers


def refused_flags(
    jobs: Sequence[Job], checkout: str | None, say: Callable[[str], None]
) -> dict[str, list[Job]]:
    """Megatron's complaints, each with the jobs that it is about. It is imported once for all."""
    users: dict[Words, list[Job]] = {}
    for job in jobs:
        for words in _flags(job.argv):
            users.setdefault(words, []).append(job)
    refused: dict[str, list[Job]] = {}
    for words, complaint in zip(users, _ask(list(users), checkout, say), strict=True):
        if complaint:
            refused.setdefault(complaint, []).extend(users[words])
    return refused


def _flags(argv: Sequence[str]) -> list[Words]:
    starts = [place for place, word in enumerate(argv) if word.startswith("--")]
    return [tuple(argv[a:b]) for a, b in zip(starts, [*starts[1:], len(argv)], strict=True)]


def _ask(flags: list[Words], checkout: str | None, say: Callable[[str], None]) -> list[str | None]:
    options = ["--checkout", checkout] if checkout else []
    if not (checkout and Path(checkout, "megatron").is_dir()) and (wheel := provide_wheel(say)):
        options += ["--wheel", str(wheel)]
    with tempfile.TemporaryDirectory(prefix="megasweep-") as folder:
        file = Path(folder, "flags.json")
        file.write_text(json.dumps(flags))
        trainer = [sys.executable, "-P", "-m", "megasweep.workloads.pretrain", "--device", "cpu"]
        output = _run([*trainer, *options, "--check-flags", str(file), "--", *_NO_TOKENIZER])
        answer = json.loads(file.read_text())
    if not isinstance(answer, dict):
        last_lines = "\n  ".join(output.splitlines()[-_LINES_SHOWN:])
        raise UsageError(
            f"{checkout or 'Megatron'} does not start on this machine's CPU, so nothing can be "
            f"rehearsed. It needs megasweep[cpu], and whatever else it imports:\n  {last_lines}"
        )
    complaints: list[str | None] = answer["complaints"]
    return complaints


def _run(command: list[str]) -> str:
    try:
        return subprocess.run(
            command,
            env=os.environ | {"MEGASWEEP_CACHE": str(cache_folder())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        ).stdout
    except subprocess.TimeoutExpired:
        return f"It gave no answer in {_TIMEOUT_S} s."
