"""A tracked run as its last rank sees it. What an attempt notes here, the next one continues."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .choices import RECORD


@dataclass(frozen=True)
class TrackedRun:
    tracking: dict[str, Any]
    run_dir: Path
    sweep_dir: Path

    def _noted(self) -> dict[str, dict[str, str]]:
        file = self.run_dir / RECORD
        return json.loads(file.read_text()) if file.exists() else {}

    def earlier_id(self, tracker: str) -> str | None:
        return self._noted().get(tracker, {}).get("id")

    def note(self, tracker: str, **facts: str) -> None:
        partial = self.run_dir / f".{RECORD}"
        partial.write_text(json.dumps(self._noted() | {tracker: facts}, indent=2))
        partial.replace(self.run_dir / RECORD)
