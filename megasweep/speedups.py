"""The speed-up tables that end a timed sweep in the terminal."""

from collections.abc import Iterable

from megasweep.analysis.formats import number, significant
from megasweep.analysis.latency import Chart, Latency, Speedup, size_text
from megasweep.terminal import print_table, say


def say_speedups(charts: Iterable[Chart]) -> None:
    for chart in (chart for chart in charts if chart.speedups):
        say(f"\n{chart.title}: speed-up over {chart.baseline}")
        unit = "CPU ms" if chart.on_cpu else "ms"
        titles = [f">{chart.size_name}", "variant", f">{unit}", ">baseline's", ">speed-up"]
        first = 0 if chart.size_name else 1
        print_table(
            [*titles, "95% interval", "result"][first:],
            (_cells(speedup)[first:] for speedup in chart.speedups),
        )


def _cells(speedup: Speedup) -> list[str]:
    ratio = speedup.ratio
    return [
        size_text(speedup.size),
        speedup.variant,
        _milliseconds(speedup.own),
        _milliseconds(speedup.baseline),
        number(ratio and ratio.value, ".2f"),
        f"{ratio.low:.2f} to {ratio.high:.2f}" if ratio and ratio.high else "",
        speedup.remark,
    ]


def _milliseconds(latency: Latency | None) -> str:
    return significant(latency.ms.value) if latency and latency.ms else ""
