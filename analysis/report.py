"""One HTML file that needs no network."""

from collections import Counter
from pathlib import Path

import jinja2

from megasweep import __version__
from megasweep.analysis.comparison import compare
from megasweep.analysis.formats import count, number
from megasweep.analysis.frames import Results
from megasweep.analysis.plots import loss_figure
from megasweep.sweeps.files import write_atomically
from megasweep.sweeps.naming import rejected_name

_MOST_REJECTED = 500


def write_report(results: Results, path: Path, title: str) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, count=count)
    groups = compare(results)
    runs = [run for group in groups for run in group.runs]
    page = environment.get_template("report.html.j2").render(
        title=title,
        version=__version__,
        statuses=Counter(run.row["status"] for run in runs),
        on_cpu=any(run.row["device"] == "cpu" for run in runs),
        emulated=any(run.row["fp8_emulated"] for run in runs),
        groups=[(group, loss_figure(group)) for group in groups],
        unfinished=[run.row for run in runs if not run.completed],
        rejected=results.rejected[:_MOST_REJECTED],
        rejected_name=rejected_name,
        rejected_count=len(results.rejected),
    )
    write_atomically(path, page)
