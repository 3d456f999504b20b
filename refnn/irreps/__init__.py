"""Features that transform under O(3): their layout, harmonics, rotations, products and a gate.

The conventions are e3x's: Cartesian order, Racah normalisation, and row vectors, so that
Y(v) D(R) = Y(v R). Results are computed in float64 and rounded to the dtype of the first argument.
"""

from refnn.irreps.cartesian import from_cartesian, to_cartesian
from refnn.irreps.coupling import clebsch_gordan
from refnn.irreps.gate import gate, sigmoid
from refnn.irreps.harmonics import spherical_harmonics
from refnn.irreps.layout import Block, blocks, layout_of
from refnn.irreps.neighbors import neighbor_pairs, radial_basis
from refnn.irreps.rotations import random_rotation, reflect, rotate, wigner_d

__all__ = [
    "Block",
    "blocks",
    "clebsch_gordan",
    "from_cartesian",
    "gate",
    "layout_of",
    "neighbor_pairs",
    "radial_basis",
    "random_rotation",
    "reflect",
    "rotate",
    "sigmoid",
    "spherical_harmonics",
    "to_cartesian",
    "wigner_d",
]
