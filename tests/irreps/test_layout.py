import pytest

from refnn.irreps import Block, blocks, layout_of


def test_blocks_without_pseudotensors_alternate_in_parity():
    assert blocks(1, 2) == (
        Block("0+", 0, slice(0, 1)),
        Block("1-", 0, slice(1, 4)),
        Block("2+", 0, slice(4, 9)),
    )


def test_blocks_with_pseudotensors_have_a_slot_for_each_parity():
    assert blocks(2, 1) == (
        Block("0+", 0, slice(0, 1)),
        Block("0-", 1, slice(0, 1)),
        Block("1+", 0, slice(1, 4)),
        Block("1-", 1, slice(1, 4)),
    )


def test_blocks_refuses_bad_arguments_even_when_an_equal_one_is_cached():
    assert blocks(1, 2) is blocks(1, 2)
    with pytest.raises(TypeError, match=r"max_degree .* got 2\.0"):
        blocks(1, 2.0)
    with pytest.raises(ValueError, match="parities must be 1 or 2, got 3"):
        blocks(3, 2)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((1, 1, 5), (1, 0)), ((None, 2, 9, None), (2, 2)), ([0, 3, 1, 16, 4], (1, 3))],
)
def test_layout_of(shape, expected):
    assert layout_of(shape) == expected


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((9, 4), "at least 3 axes"),
        ((None, 9, 4), "must be known"),
        ((1, None, 4), "must be known"),
        ((3, 9, 4), "must be 1 or 2"),
        ((1, 7, 4), "nearest valid sizes are 4 and 9"),
        ((1, 0, 4), "nearest valid size is 1"),
    ],
)
def test_layout_of_says_what_is_wrong(shape, reason):
    with pytest.raises(ValueError, match=f"^dy must have shape .*{reason}") as caught:
        layout_of(shape, "dy")
    assert str(shape) in str(caught.value)
