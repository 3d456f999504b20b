"""The paths of a tensor product, and their non-zero coefficients as a kernel reads them.

A path takes one block of each factor to one block of the product, and has a weight of its own.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from refnn.execution.tracing import Array, Index
from refnn.irreps.coupling import coefficients, table_shape, triangles
from refnn.irreps.layout import Block, blocks

Layout = tuple[int, int]  # P and max_degree
Layouts = tuple[Layout, ...]  # of x1, of x2 and of their product
Path = tuple[Block, ...]
Rule = Callable[[Block, Block, Block], bool]


class Terms(NamedTuple):
    """All terms C[a, b, c] x1[a] x2[b] with one parity of each, of which there are K."""

    a: Index  # the components of x1 with its parity, on the axes (P, M) flattened
    b: Index  # likewise of x2
    c: Index  # and of the product
    shape: tuple[int, ...]  # how many c, b and a there are
    entries: Array  # (K,): each term's place in an array of that shape, flattened
    paths: Array  # (K,): its weight's place in the kernel's first six axes, flattened
    coefficients: Array  # (K,)


def product_layout(
    first: Layout, second: Layout, max_degree: int | None, include_pseudotensors: bool
) -> Layout:
    (p1, l1), (p2, l2) = first, second
    l3 = max(l1, l2) if max_degree is None else max_degree
    if l3 > l1 + l2:
        raise ValueError(f"max_degree is {l3}; expected at most {l1} + {l2}, the inputs' degrees")
    table_shape(l1, l2, l3)  # refuses huge degrees
    return 1 + (include_pseudotensors and (p1 * p2 > 1 or l1 * l2 * l3 > 0)), l3


def parities_multiply(first: Block, second: Block, product: Block) -> bool:
    return first.sign * second.sign == product.sign


def paths_of(layouts: Layouts, rule: Rule = parities_multiply) -> Iterator[Path]:
    for degrees in triangles(*(max_degree for _, max_degree in layouts)):
        choices = (
            blocks(*layout)[degree * layout[0] : (degree + 1) * layout[0]]
            for layout, degree in zip(layouts, degrees, strict=True)
        )
        yield from (path for path in itertools.product(*choices) if rule(*path))


def kernel_shape(layouts: Layouts) -> tuple[int, ...]:
    """e3x's, without the axis of features."""
    return tuple(size for parities, degree in layouts for size in (parities, degree + 1))


def layouts_in(shape: tuple[int, ...]) -> Layouts:
    """The inverse of `kernel_shape`."""
    return tuple((shape[n], shape[n + 1] - 1) for n in (0, 2, 4))


def kernel_index(path: Path) -> tuple[int, ...]:
    return tuple(n for block in path for n in (block.parity, block.degree))


@functools.lru_cache(maxsize=64)
def is_path(layouts: Layouts) -> Array:
    """Which entries of a kernel are weights, with an axis of size 1 for the features."""
    found = np.zeros((*kernel_shape(layouts), 1), bool)
    for path in paths_of(layouts):
        found[kernel_index(path)] = True
    return found


def paths_into(layouts: Layouts) -> Array:
    """How many paths end in each block of the product, but at least 1, as (P, degree, 1)."""
    return np.maximum(is_path(layouts).sum((0, 1, 2, 3)), 1)


@functools.lru_cache(maxsize=256)
def terms_of(layouts: Layouts, dtype: Any, rule: Rule = parities_multiply) -> tuple[Terms, ...]:
    by_signs = defaultdict(list)
    for path in paths_of(layouts, rule):
        by_signs[tuple(block.sign for block in path)].append(path)
    return tuple(_terms(layouts, paths, dtype) for paths in by_signs.values())


def _terms(layouts: Layouts, paths: list[Path], dtype: Any) -> Terms:
    places, numbers, values = [], [], []
    for path in paths:
        block = coefficients(*(each.degree for each in path))
        starts = [
            each.parity * (max_degree + 1) ** 2 + each.components.start
            for each, (_, max_degree) in zip(path, layouts, strict=True)
        ]
        places.append(np.argwhere(block) + starts)  # (terms, 3)
        values.append(block[block != 0])
        number = np.ravel_multi_index(kernel_index(path), kernel_shape(layouts))
        numbers.append(np.full(len(values[-1]), number))
    used, ranks = zip(*(np.unique_inverse(axis) for axis in np.concatenate(places).T), strict=True)
    shape = tuple(map(len, used[::-1]))
    a, b, c = (slice(n[0], n[-1] + 1) if n[-1] - n[0] < len(n) else n for n in used)
    entries = np.ravel_multi_index(ranks[::-1], shape)
    return Terms(
        a, b, c, shape, entries, np.concatenate(numbers), np.concatenate(values).astype(dtype)
    )
