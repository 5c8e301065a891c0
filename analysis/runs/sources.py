"""Find the sweep folders and the possible logs in the paths that a user gives."""

import os
from collections.abc import Iterable
from pathlib import Path

from megasweep.analysis.logs.events import is_event_file
from megasweep.analysis.logs.job_files import streams_beside
from megasweep.analysis.logs.parallel import unreadable
from megasweep.analysis.logs.text import looks_binary
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.store.folder import Manifest, SweepFolder

# Source code and our own reports quote log lines, and datasets are too large to search.
_NEVER_LOGS = {
    *(".c", ".cpp", ".cu", ".h", ".ipynb", ".py", ".sbatch", ".sh", ".toml", ".yaml", ".yml"),
    *(".csv", ".htm", ".html", ".jsonl", ".svg", ".tsv"),
    *(".bin", ".distcp", ".idx", ".npy", ".parquet", ".pkl", ".pt", ".safetensors"),
}


class Sources:
    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self.found: list[SweepFolder | Path] = []
        self.manifests: dict[SweepFolder, Manifest] = {}
        self.skipped: dict[Path, str] = {}
        self.named = list(map(user_path, paths))
        self._seen: set[Path] = set()
        for path in self.named:
            if not path.exists():
                raise UsageError(
                    f"{path} does not exist. Give a sweep folder, a log or a folder of logs."
                )
            if path.is_file() and _is_a_page(path):
                raise UsageError(
                    f"{path} is a web page, such as a report, and not a log. "
                    "Give the sweep folder or the logs that it was made from."
                )
            for stream in (path, *streams_beside(path)):
                self._visit(stream, was_named=True)

    @property
    def files(self) -> list[Path]:
        return [source for source in self.found if isinstance(source, Path)]

    def _visit(self, path: Path, *, was_named: bool = False) -> None:
        try:
            if (real := Path(os.path.realpath(path))) in self._seen:
                return
            self._seen.add(real)
            if path.is_dir():
                self._visit_folder(path, was_named)
            elif reason := _why_no_log(path, was_named):
                self.skipped[path] = reason
            else:
                self.found.append(path)
        except OSError as error:
            self.skipped[path] = unreadable(error)

    def _visit_folder(self, path: Path, was_named: bool) -> None:
        if not (sweep := SweepFolder(path)).exists():
            # Links last, so that `latest.log` does not give a run its name.
            for child in sorted(path.iterdir(), key=lambda child: (child.is_symlink(), child)):
                leads_out = child.is_symlink() and child.is_dir()
                if not (child.name.startswith(".") or leads_out):
                    self._visit(child)
            return
        try:
            self.manifests[sweep] = sweep.read()
            self.found.append(sweep)
        except UsageError as error:
            if was_named:
                raise
            self.skipped[path] = str(error)


def _is_a_page(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in (".htm", ".html")


def _why_no_log(path: Path, was_named: bool) -> str | None:
    if was_named and path.is_fifo():
        return None  # reading its first bytes would consume them
    if not path.is_file():
        return "it is not a regular file"
    if is_event_file(path):
        return None
    if not was_named and (suffix := Path(path.name.removesuffix(".gz")).suffix) in _NEVER_LOGS:
        return f"a {suffix} file is read only if it is named"
    return "it is not text, or gzip of text" if looks_binary(path) else None
