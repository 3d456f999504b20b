"""Features that transform under O(3): their layout, harmonics, rotations and a gate."""

from refnn.irreps.layout import Block, blocks, layout_of

__all__ = ["Block", "blocks", "layout_of"]
