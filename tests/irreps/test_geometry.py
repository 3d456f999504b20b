"""Neighbour pairs, the radial basis, Cartesian tensors and the segment sum."""

import autograd
import ml_dtypes
import numpy as np
import pytest
from autograd.test_util import check_grads
from hypothesis import given
from hypothesis import strategies as st

import refnn
from refnn import irreps


@given(st.integers(0, 30), st.floats(0.1, 4), st.integers(1, 4), st.integers(0, 99))
def test_neighbor_pairs_are_those_of_a_search_of_all_pairs(count, cutoff, molecules, seed):
    rng = np.random.default_rng(seed)
    positions = rng.normal(size=(count, 3)).round(1)
    segments = rng.integers(molecules, size=count) * 10**15 - 7
    near = np.linalg.norm(positions[:, None] - positions, axis=-1) <= cutoff + 1e-7
    near &= ~np.eye(count, dtype=bool)
    assert np.array_equal(irreps.neighbor_pairs(positions, cutoff + 1e-7), np.nonzero(near))
    same = np.nonzero(near & (segments[:, None] == segments))
    assert np.array_equal(irreps.neighbor_pairs(positions, cutoff + 1e-7, segments), same)


def test_the_radial_basis_fades_smoothly_and_has_no_nan_past_the_cutoff():
    r = np.array([0, 1, 2.9, 2.999999, 3, 3.5, 1e300, np.inf])
    basis = irreps.radial_basis(r, 4, 3)
    np.testing.assert_allclose(basis[1], np.exp(-((4 / 3 - np.arange(4)) ** 2) - 1 / 8))
    slope = autograd.elementwise_grad(lambda r: irreps.radial_basis(r, 4, 3))
    for values in basis, slope(r), autograd.elementwise_grad(slope)(r):
        assert np.isfinite(values).all()
        assert not values[3:].any()
    assert np.isnan(irreps.radial_basis(np.nan, 2, 3)).all()
    assert irreps.radial_basis(r[:3].astype(np.float32), 4, 3).dtype == np.float32
    check_grads(lambda r: irreps.radial_basis(r, 4, 3))(np.array([0.3, 1.7, 4.0]))


def test_cartesian_tensors_split_into_dot_cross_and_harmonic():
    a, b = np.random.default_rng(0).normal(size=(2, 5, 3))
    x = irreps.from_cartesian(a[:, :, None] * b[:, None])
    np.testing.assert_allclose(x[:, :4], np.column_stack([np.vecdot(a, b), np.cross(a, b)]))
    square = irreps.from_cartesian(a[:, :, None] * a[:, None])[:, 4:]
    np.testing.assert_allclose(
        square, np.vecdot(a, a)[:, None] * irreps.spherical_harmonics(a, 2)[:, 4:]
    )
    np.testing.assert_allclose(irreps.to_cartesian(x), a[:, :, None] * b[:, None])
    rot = irreps.random_rotation(0)
    turned = irreps.to_cartesian(x @ irreps.wigner_d(rot, 2))
    np.testing.assert_allclose(turned, rot.T @ irreps.to_cartesian(x) @ rot)
    check_grads(lambda x: irreps.from_cartesian(irreps.to_cartesian(x) ** 2))(x)


@given(st.integers(0, 12), st.sampled_from([(), (3,), (2, 0), (2, 4, 3)]), st.integers(1, 5))
def test_the_segment_sum_is_a_product_with_an_indicator(rows, shape, count):
    rng = np.random.default_rng(rows)
    x, segments = rng.normal(size=(rows, *shape)), rng.integers(count, size=rows)
    indicator = 1.0 * (np.arange(count)[:, None] == segments)
    total = refnn.segment_sum(x, segments, count)
    np.testing.assert_allclose(total, np.tensordot(indicator, x, 1), atol=1e-14)
    check_grads(lambda x: refnn.segment_sum(x * x, segments, count))(x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_long_segment_sum_does_not_stall_in_a_half_type(dtype):
    total = refnn.segment_sum(np.ones(4096, dtype), np.zeros(4096, int), 1)
    assert (total.dtype, total[0]) == (dtype, 4096)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: refnn.segment_sum(np.ones(2), [0, -1], 2), "segments holds -1"),
        (lambda: refnn.segment_sum(np.ones(2), [0, 2], 2), "segments holds 2"),
        (lambda: refnn.segment_sum(np.ones(3), [0, 1], 2), r"segments has shape \(2,\)"),
        (lambda: refnn.segment_sum(np.ones(2), [0, 1], 2.0), "count is 2.0"),
        (lambda: irreps.neighbor_pairs(np.ones((2, 4, 3)), 1), "pass segments"),
        (lambda: irreps.neighbor_pairs(np.full((2, 3), np.nan), 1), "must be finite"),
        (lambda: irreps.neighbor_pairs(np.ones((2, 3)), 0), "cutoff must be"),
        (
            lambda: irreps.neighbor_pairs(np.ones((2, 3)), 1, [0.5, 1]),
            "segments must be 2 integers",
        ),
        (lambda: irreps.radial_basis(1.0, 2.5, 8), "count must be"),
        (lambda: irreps.to_cartesian(np.ones((1, 9, 4))), "pick one parity"),
        (lambda: irreps.from_cartesian(np.ones(9)), "tensor must have shape"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
