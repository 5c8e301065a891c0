"""What the report shows of the profiled runs."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from megasweep.analysis.comparing.configurations import grouped
from megasweep.analysis.summary.findings import Findings
from megasweep.analysis.summary.profile_table import TITLES, device_of, lines_of, notes_on
from megasweep.analysis.traces.profiles import untraced

_MOST_DIVIDED = 10  # runs, whose traces are read
_MOST_LINKS = 16  # for each run


def about_profiles(findings: Findings, report: Path) -> dict[str, Any]:
    def href(file: Path) -> str:
        """A relative link still holds when the sweep folder is copied to a laptop."""
        return quote(os.fsencode(os.path.relpath(file.resolve(), report.resolve().parent)))

    # The runs that `megasweep profile` was given come first, and then the fastest.
    profiles = sorted(findings.profiles, key=lambda p: not p.folder.profile_of(p.planned).exists())
    lacking = grouped(untraced(findings.runs, findings.results.planned), lambda found: found[1])
    return {
        "profile_of": {profile.run: profile for profile in profiles},
        "profiled": [(p, device_of(p), lines_of(p), notes_on(p)) for p in profiles[:_MOST_DIVIDED]],
        "untraced": {why: [run for run, _ in own] for why, own in lacking.items()},
        "part_titles": TITLES,
        "href": href,
        "most_links": _MOST_LINKS,
    }
