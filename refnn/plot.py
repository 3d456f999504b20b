"""Pictures of attention weights and of irrep features. Each function returns its figure."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refnn.core.arrays import Array, real_array
from refnn.irreps.layout import blocks, layout_of, orders_of

try:
    from matplotlib import pyplot
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "refnn.plot needs Matplotlib; install it with: pip install matplotlib", name=error.name
    ) from error

__all__ = ["attention", "irreps"]

_BLOCKED: dict[str, Any] = {"facecolor": "white", "edgecolor": "0.55", "hatch": "////"}


def attention(
    intermediates: Mapping[str, Array],
    index: int = 0,
    tokens: Sequence[object] | None = None,
    title: str | None = None,
    limit: float | None = None,
) -> Figure:
    """Each head's weights for sequence `index` of `layer.intermediates(x, ...)`.

    Entries that a mask blocks, with True, −∞ or `finfo.min`, are hatched, so that they differ
    from weights that are merely small. `tokens` labels the positions. The colours end at `limit`,
    by default the largest weight; give pictures that are compared the same one.
    """
    weights, blocked = _weights_and_blocked(intermediates, index)  # (heads, queries, keys)
    (heads, length, _), top = weights.shape, _top(weights, limit)
    if tokens is not None and len(tokens) != length:
        raise ValueError(f"tokens has {len(tokens)} entries; expected {length}, one a position")
    labels = [] if tokens is None else [str(token) for token in tokens]
    turn = 90 if any(len(label) > 1 for label in labels) else 0
    columns = min(heads, 4)
    rows, side = math.ceil(heads / columns), 2.3 if tokens is None else max(2.5, 0.2 * length)
    size = side * columns + 1.2, side * rows + 0.3 + 0.4 * bool(title) + 0.4 * blocked.any()
    figure = pyplot.figure(figsize=size, layout="constrained")
    for head in range(heads):
        axes = figure.add_subplot(rows, columns, head + 1)
        axes.patch.set(**_BLOCKED)  # shows through the masked cells
        shown = np.ma.array(weights[head], mask=blocked[head])
        image = axes.imshow(shown, "viridis", vmin=0, vmax=top, aspect="auto", interpolation="none")
        # NaN is transparent too, and must not pass for blocked.
        queries, keys = np.nonzero(np.isnan(weights[head]) & ~blocked[head])
        axes.scatter(keys, queries, marker="x", color="black")
        axes.set(title=f"head {head}", xlabel="key", ylabel="query")
        for axis, rotation in ((axes.xaxis, turn), (axes.yaxis, 0)):
            axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
            if tokens is not None:
                axis.set_ticks(range(length), labels, rotation=rotation, parse_math=False)
    figure.colorbar(image, ax=figure.axes, label="attention weight", aspect=20 * rows)
    if blocked.any():
        legend = [Patch(label="blocked", **_BLOCKED)]
        figure.legend(handles=legend, loc="outside lower right", frameon=False)
    if title:
        figure.suptitle(title)
    return figure


def irreps(x: ArrayLike, title: str | None = None, limit: float | None = None) -> Figure:
    """Features of shape (P, (L+1)**2, F), as one panel for each degree and parity.

    The colours end at ±`limit`, by default the largest size.
    """
    x = real_array(x, "x").astype(np.float64)
    (parities, max_degree), top = layout_of(x.shape), _top(x, limit)
    if math.prod(x.shape[:-3]) != 1 or x.size == 0:
        raise ValueError(
            f"x has shape {x.shape}; expected one example, (P, (max_degree+1)**2, features), "
            "with at least one feature"
        )
    x = x.reshape(x.shape[-3:])
    heights = [2 * degree + 1 for degree in range(max_degree + 1)]
    size = 2.8 * parities + 1.2, 0.22 * sum(heights) + 0.4 * len(heights) + 0.9
    figure = pyplot.figure(figsize=size, layout="constrained")
    grid = figure.subplots(
        len(heights), parities, sharex=True, squeeze=False, height_ratios=heights
    )
    colors = pyplot.get_cmap("RdBu_r").with_extremes(bad="black")
    for block in blocks(parities, max_degree):
        degree = block.degree
        axes = grid[degree, block.parity]
        values = x[block.parity, block.components]  # (2l + 1, F)
        image = axes.imshow(
            values, colors, vmin=-top, vmax=top, aspect="auto", interpolation="none"
        )
        parity = "even" if block.sign > 0 else "odd"
        axes.set_title(f"{block.name}: degree {degree}, {parity}", fontsize="medium")
        axes.set_yticks(range(len(values)), [f"{m:+}" if m else "0" for m in orders_of(degree)])
        axes.set(ylabel="m", xlabel="feature" if degree == max_degree else "")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=grid, label="value")
    if title:
        figure.suptitle(title)
    return figure


def _top(values: Array, limit: float | None) -> float:
    if limit is None:
        return np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    if not isinstance(limit, Real) or not 0 < limit < math.inf:
        raise ValueError(f"limit is {limit!r}; expected a number above 0, or None")
    return limit


def _weights_and_blocked(intermediates: Mapping[str, Array], index: int) -> tuple[Array, Array]:
    if not isinstance(intermediates, Mapping) or not {"mask", "softmax"} <= intermediates.keys():
        raise TypeError(
            f"intermediates is a {type(intermediates).__name__} without 'mask' and 'softmax'; "
            "expected the result of layer.intermediates(x, ...)"
        )
    weights, scores = intermediates["softmax"], intermediates["mask"]  # scores with masks added
    if weights.size == 0:
        raise ValueError(f"the weights have shape {weights.shape}; expected at least one token")
    if not isinstance(index, int | np.integer) or not -len(weights) <= index < len(weights):
        raise ValueError(f"index is {index!r}; expected an integer from 0 to {len(weights) - 1}")
    # float16's minimum serves as a mask in any dtype. A row of it alone still has weights.
    blocked = (scores[index] <= np.finfo(np.float16).min / 2) & ~(weights[index] > 0)
    return weights[index], blocked
