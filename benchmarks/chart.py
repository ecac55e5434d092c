"""Draws the input-layer rows of a results file: python -m benchmarks.chart RESULTS CHART."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.contenders import TRANSFORMERS, US, VLLM, VLLM_FAST

_COLOURS = {US: "#0b6e4f", VLLM_FAST: "#d1781f", VLLM: "#e9bd8c", TRANSFORMERS: "#9aa3ad"}


def draw(results: dict[str, Any], path: Path) -> bool:
    """A bar for each contender's median time. False if no row has a peer to draw."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in results["rows"] if TRANSFORMERS in row["figures"]]
    if not rows:
        return False
    figure = Figure(figsize=(8.5, 0.9 + 0.72 * len(rows)), layout="constrained")
    axes = figure.subplots()
    top, ticks, legend = 0, [], {}
    for row in rows:
        names = [name for name in _COLOURS if name in row["figures"]]
        for offset, name in enumerate(names):
            value = row["figures"][name]
            legend[name] = axes.barh(top + offset, value, height=0.85, color=_COLOURS[name])
            label = f"{value:,.1f}" if value < 100 else f"{value:,.0f}"
            axes.bar_label(legend[name], [label], padding=3, fontsize=8)
        ticks.append(top + (len(names) - 1) / 2)
        top += len(names) + 1
    axes.set_yticks(ticks, [row["name"] for row in rows], fontsize=9)
    axes.set(xscale="log", ylim=(top - 1, -1))
    axes.set_xlabel("Median time in ms, on a log scale (shorter is better)")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": US}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    return True


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
