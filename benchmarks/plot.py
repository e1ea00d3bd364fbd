"""Draws the figures of `overhead --json` and `catch_rate --json`.

python -m benchmarks.plot overhead.json catch.json docs/images/performance.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def colours(names):
    return ["#1f77b4" if name.startswith("trainguard") else "#a9b0bb" for name in names]


def main(overhead_path, catch_path, picture):
    overhead, catch = (json.loads(Path(path).read_text()) for path in (overhead_path, catch_path))
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    *timing, caught = figure.subplots(1, 3)
    for axes, size in zip(timing, ("standard", "tiny")):
        rows = dict(list(overhead["sizes"][size].items())[1:])
        added = [100 * (row["ratio"] - 1) for row in rows.values()]
        errors = [
            [100 * abs(row["interval"][end] - row["ratio"]) for row in rows.values()]
            for end in (0, 1)
        ]
        axes.barh(list(rows), added, xerr=errors, color=colours(rows))
        # Always to the right: noise makes some bars negative, and the names are on the left.
        for place, (value, above) in enumerate(zip(added, errors[1])):
            end = max(value + above, 0), place
            axes.annotate(f"{value:.1f}", end, (4, -3), textcoords="offset points", fontsize=9)
        axes.set(title=f"{size} size", xlabel="added step time, %")
        axes.set_xscale("symlog", linthresh=10)
        axes.set_xticks([0, 5, 10, 100], ["0", "5", "10", "100"])
        lowest = min(value - below for value, below in zip(added, errors[0]))
        axes.set_xlim(min(lowest, 0) - 1, 4 * max(added))
    timing[1].set_yticklabels([])
    sound = [
        sum(case["survived"] and case["finite"] for case in cases.values())
        for cases in catch.values()
    ]
    caught.bar_label(caught.barh(list(catch), sound, color=colours(catch)), padding=4)
    total = len(catch["trainguard"])
    caught.set(
        title="survived with finite weights", xlabel=f"faults, of {total}", xlim=(0, total + 2)
    )
    for axes in figure.axes:
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(overhead["hardware"], fontsize="medium")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
