"""A picture of a failing case: each element's error over its tolerance."""

import io
from typing import Any

import numpy as np

from refnn.conformance.judge import describe
from refnn.conformance.report import Finding
from refnn.core.arrays import Array

SOFTWARE = "refnn"  # in the PNG's metadata, which marks a file as safe to replace
_DECADES = 3


def error_figure(finding: Finding) -> Any:
    """A Matplotlib figure of the wrong arrays, up to three, in a finding's smallest case."""
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    ratios = sorted(finding.example.ratios.items(), key=lambda item: -item[1].max())[:3]
    if not ratios:
        raise ValueError(f"the finding has no wrong values to show: {finding.headline}")
    figure = Figure(figsize=(2.5 + 3.6 * len(ratios), 3.8), layout="constrained")
    # Blue passes and red fails; the two differ for colour-blind readers too.
    colours = colormaps["RdBu_r"].with_extremes(bad="black")
    scale = LogNorm(10.0**-_DECADES, 10.0**_DECADES)
    for axes, (name, ratio) in zip(np.ravel(figure.subplots(1, len(ratios))), ratios, strict=True):
        rows = np.maximum(ratio.reshape(-1, ratio.shape[-1]), scale.vmin)
        image = axes.imshow(rows, cmap=colours, norm=scale, aspect="auto", interpolation="nearest")
        axes.set(title=f"{describe(name)} {list(ratio.shape)}", **_labels(finding, name, ratio))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    label = "error / tolerance: above 1 fails"
    finite = all(np.isfinite(ratio).all() for _, ratio in ratios)
    figure.colorbar(
        image, ax=figure.axes, extend="both", label=label + "\nblack: not finite" * (not finite)
    )
    figure.suptitle(f"{finding.layer}: {finding.headline}", wrap=True, parse_math=False, size=11)
    return figure


def _labels(finding: Finding, name: str, ratio: Array) -> dict[str, str]:
    if name not in ("x", "y"):
        return {"xlabel": "column" if ratio.ndim > 1 else "element", "ylabel": "row"}
    rows = "token" if finding.layer == "encoder" else "component"
    within = (
        "sequence by sequence" if finding.layer == "encoder" else "parity by parity, point by point"
    )
    return {"xlabel": "feature", "ylabel": f"{rows}, {within}"}


def error_png(finding: Finding) -> bytes:
    error_figure(finding).savefig(buffer := io.BytesIO(), dpi=110, metadata={"Software": SOFTWARE})
    return buffer.getvalue()
