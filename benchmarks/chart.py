"""Draws the panels of report.py, read as JSON, in matplotlib's own environment.

python -m benchmarks.chart PATH < panels.json
"""

import json
import sys

import matplotlib
from matplotlib.figure import Figure


def draw(panels: list[dict], path: str) -> None:
    # Text stays text, and the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "purra", "font.size": 9})
    heights = [len(panel["bars"]) for panel in panels]
    figure = Figure(figsize=(8, 0.24 * sum(heights) + 0.45 * len(panels) + 0.4), layout="tight")
    figure.suptitle("Shorter is better. Bars are medians; lines span the rounds.", fontsize=9)
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (axes,), panel in zip(grid, panels, strict=True):
        for name, middle, low, high, label in panel["bars"]:
            colour = "#d9622b" if name.startswith("Purra") else "#9aa5b1"
            axes.barh(name, middle, xerr=[[middle - low], [high - middle]], color=colour)
            axes.annotate(label, (high, name), (4, 0), textcoords="offset points", va="center")
        axes.set_title(panel["title"], loc="left", fontsize=9, fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.load(sys.stdin), sys.argv[1])
