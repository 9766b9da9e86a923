"""Benchmark results as a table and as a plot."""

import statistics
from typing import Any

from jbn._bench.results import Results, Row
from jbn._extras import require


def _title(results: Results) -> str:
    if results.kind == "timing":
        return f"Timed on {results.hardware}"
    return f"Compiled for the {results.hardware.upper()}: byte counts, not timings"


def _cell(value: float | None, pattern: str, unit: float = 1) -> str:
    return "-" if value is None else pattern.format(value / unit)


def _columns(results: Results, row: Row) -> dict[str, str]:
    if results.kind == "timing":
        own = {
            "median ms": _cell(row.seconds, "{:.3f}", 1e-3),
            "spread": _cell(row.spread, "{:.0%}"),
        }
    else:
        own = {
            "moved GB": _cell(row.moved_bytes, "{:.3f}", 1e9),
            "passes": _cell(row.passes, "{:.2f}"),
            "kernels": _cell(row.kernels, "{:.0f}"),
        }
    return own | {
        "over flax": _cell(results.ratio(row), "{:.3f}"),
        "compile s": _cell(row.compile_seconds, "{:.1f}"),
        "memory MiB": _cell(row.memory_bytes, "{:.0f}", 2**20),
    }


def table(results: Results) -> str:
    """One block for each case, and the geometric means of the layers' ratios."""
    lines = [_title(results), ", ".join(f"{k} {v}" for k, v in results.versions.items())]
    group, layer_ratios = None, {}
    for row in results.rows:
        columns = _columns(results, row)
        if row.group != group:
            group = row.group
            lines += ["", ", ".join(group), " " * 18 + "".join(f"{name:>12}" for name in columns)]
        lines.append(f"  {row.candidate:16}" + "".join(f"{cell:>12}" for cell in columns.values()))
        if (ratio := results.ratio(row)) and not row.case.startswith("ResNet"):
            layer_ratios.setdefault(row.direction, {}).setdefault(row.candidate, []).append(ratio)
    for direction, ratios in layer_ratios.items():
        means = (f"{name} {statistics.geometric_mean(r):.2f}" for name, r in ratios.items())
        lines += ["", f"Layers over flax, {direction}, geometric mean: {', '.join(means)}"]
    return "\n".join(lines)


def plot(results: Results) -> Any:
    """A matplotlib figure of every candidate's ratio to Flax."""
    groups = list(dict.fromkeys(row.group for row in results.rows))
    figure = require("matplotlib.figure", "`--plot`").Figure(
        figsize=(10, 1.8 + 0.3 * len(groups)), layout="constrained"
    )
    axes = figure.subplots()
    names = [
        name for name in dict.fromkeys(row.candidate for row in results.rows) if name != "flax"
    ]
    for index, name in enumerate(names):
        rows = [row for row in results.rows if row.candidate == name]
        places = [groups.index(row.group) for row in rows]
        marker = "osD^vP*X<>"[index % 10]
        axes.plot([results.ratio(row) for row in rows], places, marker, label=name, alpha=0.85)
    axes.axvline(1, color="0.3", linewidth=1, label="flax")
    axes.set_yticks(range(len(groups)), [", ".join(group) for group in groups], fontsize=8)
    axes.set(xlim=(0, None), ylim=(len(groups) - 0.5, -0.5), title=_title(results))
    axes.set_xlabel(
        f"{'Time' if results.kind == 'timing' else 'Bytes'} over Flax's (less is better)"
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, fontsize=8)
    return figure
