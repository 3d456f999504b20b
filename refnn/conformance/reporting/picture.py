"""A picture of a failing case: each element's error over its tolerance."""

import io
import math
import textwrap
from typing import Any

import numpy as np

from refnn.conformance.reporting.report import Finding
from refnn.core.names import printable

SOFTWARE = "refnn"  # in the PNG's metadata, which marks a file as safe to replace
_DECADES_BELOW = 3  # shown below the tolerance; above it, the scale follows the error


def error_figure(finding: Finding) -> Any:
    """A Matplotlib figure of the wrong arrays, up to three, in a finding's smallest case."""
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap, LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    ratios = sorted(
        ((n, np.atleast_1d(r)) for n, r in finding.example.ratios.items()),
        key=lambda item: -item[1].max(),
    )[:3]
    if not ratios:
        raise ValueError(f"the finding has no wrong values to show: {finding.headline}")
    figure = Figure(figsize=(2.5 + 3.6 * len(ratios), 3.8), layout="constrained")
    # Pale blue passes and red fails: they differ in lightness too, for colour-blind readers.
    largest = max(ratio[np.isfinite(ratio)].max(initial=10) for _, ratio in ratios)
    above, least = min(math.ceil(math.log10(largest)), 16), 10.0**-_DECADES_BELOW
    passing = colormaps["Blues"](np.linspace(0.02, 0.35, 32 * _DECADES_BELOW))
    failing = colormaps["OrRd"](np.linspace(0.6, 1, 32 * above))
    colours = ListedColormap(np.vstack([passing, failing])).with_extremes(bad="black")
    scale = LogNorm(least, 10.0**above)
    for axes, (name, ratio) in zip(np.ravel(figure.subplots(1, len(ratios))), ratios, strict=True):
        rows = np.maximum(ratio.reshape(-1, ratio.shape[-1]), least)
        image = axes.imshow(rows, cmap=colours, norm=scale, aspect="auto", interpolation="nearest")
        axes.set_title(f"{name} {list(ratio.shape)}", size=10)
        *others, last = finding.example.case.target.labels(name, ratio.ndim) or ["element"]
        axes.set(xlabel=last, ylabel=", ".join(others).replace("...", "row"))
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        ticks = range(0, len(rows), -(-len(rows) // 12))
        indices = [np.unravel_index(row, ratio.shape[:-1]) for row in ticks]
        axes.set_yticks(ticks, [", ".join(map(str, index)) for index in indices])
    label = "error / tolerance: above 1 fails"
    finite = all(np.isfinite(ratio).all() for _, ratio in ratios)
    figure.colorbar(
        image, ax=figure.axes, extend="both", label=label + "\nblack: not finite" * (not finite)
    )
    title = printable(f"{finding.layer}: {finding.headline}")
    figure.suptitle(textwrap.fill(title, 20 + 40 * len(ratios)), parse_math=False, size=11)
    return figure


def location_figure(location: Any) -> Any:
    """A Matplotlib figure of what `locate` found: each output's error over its tolerance."""
    from matplotlib.figure import Figure

    names, margins = list(location.margins), np.array(list(location.margins.values()))
    most = 3 * margins[np.isfinite(margins)].max(initial=3)
    figure = Figure(figsize=(8, 1.8 + 0.25 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = np.where(margins > 1, "firebrick", "lightsteelblue")
    axes.barh(range(len(names)), np.minimum(margins, most), color=colours, log=True)
    axes.set_yticks(range(len(names)), map(printable, names), parse_math=False)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(
        xlim=(10.0**-_DECADES_BELOW, most),
        ylim=(len(names) - 0.4, -0.6),
        xlabel="largest error / tolerance: above 1 is wrong",
    )
    title = f"{location.first}: {location.headline}" if location.first else "no output is wrong"
    figure.suptitle(textwrap.fill(printable(title), 80), parse_math=False, size=11)
    return figure


def as_png(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110, metadata={"Software": SOFTWARE})
    return buffer.getvalue()
