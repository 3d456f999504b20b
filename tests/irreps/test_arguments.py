"""Dtypes, unusual arrays and errors, for all functions alike."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from refnn.irreps import gate, random_rotation, reflect, rotate, spherical_harmonics, wigner_d

X = np.random.default_rng(0).integers(-5, 6, size=(3, 2, 4, 2))
D = wigner_d(random_rotation(0), 1)

CALLS = {
    "harmonics": (lambda v: spherical_harmonics(v, 4), np.array([[1, -2, 3], [0, 0, 0]])),
    "wigner_d": (lambda rot: wigner_d(rot, 3), np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])),
    "rotate": (lambda x: rotate(x, D), X),
    "reflect": (reflect, X),
    "gate": (gate, X),
}
each_call = pytest.mark.parametrize(("function", "integers"), CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_narrow_float_gets_the_rounded_float64_result(function, integers, dtype):
    if dtype == "bfloat16":
        dtype = pytest.importorskip("ml_dtypes").bfloat16
    result = function(integers.astype(dtype))
    assert result.dtype == dtype
    assert result.tobytes() == function(integers.astype(float)).astype(dtype).tobytes()


@each_call
def test_integers_lists_and_unusual_arrays_equal_clean_ones(function, integers):
    clean = integers.astype(float)
    clean.flags.writeable = False  # a write to the caller's array raises
    expected = function(clean)
    assert not np.shares_memory(expected, clean)
    strided = np.repeat(clean, 2, axis=-1)[..., ::2]
    for argument in (integers, integers.tolist(), np.asfortranarray(clean), strided):
        assert_array_equal(function(argument), expected, strict=True)


@each_call
def test_complex_input_is_refused(function, integers):
    with pytest.raises(TypeError, match=r"^(v|rot|x) must hold real numbers, got dtype complex128"):
        function(integers + 0j)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_rounded_rotation_is_still_a_rotation(dtype):
    if dtype == "bfloat16":
        dtype = pytest.importorskip("ml_dtypes").bfloat16
    rots = np.array([random_rotation(seed) for seed in range(200)]).astype(dtype)
    assert_array_equal(wigner_d(rots, 1)[:, 1:, 1:].astype(float), rots.astype(float))


@pytest.mark.parametrize("function", [spherical_harmonics, wigner_d])
@pytest.mark.parametrize(
    ("degree", "error"), [(-1, ValueError), (2.0, TypeError), (True, TypeError), (None, TypeError)]
)
def test_a_bad_degree_is_refused(function, degree, error):
    with pytest.raises(error, match=f"max_degree must be a non-negative integer, got {degree}"):
        function(np.eye(3), degree)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (spherical_harmonics, ([1, 2], 1), ValueError, r"v .* \(\.\.\., 3\), got \(2,\)"),
        (spherical_harmonics, (1.0, 1), ValueError, r"v .* \(\.\.\., 3\), got \(\)"),
        (spherical_harmonics, ([[1, 2, 3], [1]], 1), ValueError, "v .* ragged"),
        (spherical_harmonics, ("xyz", 1), TypeError, "v must hold real numbers"),
        (spherical_harmonics, ([1, None, 3], 1), TypeError, "v must hold real numbers"),
        (wigner_d, (np.eye(4), 1), ValueError, r"rot .* 3, 3\), got \(4, 4\)"),
        (wigner_d, (1.001 * np.eye(3), 1), ValueError, r"rot .* off by 0\.002"),
        (wigner_d, (1e200 * random_rotation(0), 1), ValueError, "rot .* off by"),
        (wigner_d, ([np.eye(3), -np.eye(3)], 1), ValueError, "rot .* got determinant -1"),
        (wigner_d, (np.full((3, 3), np.nan), 1), ValueError, "rot .* NaN"),
        (rotate, (X, np.eye(3)), ValueError, r"d .* \(4, 4\) or \(3, 4, 4\) .* got \(3, 3\)"),
        (rotate, (X, [D, D]), ValueError, r"d .* got \(2, 4, 4\)"),
        (rotate, (X, 1j * D), TypeError, "d must hold real numbers"),
        (rotate, (np.ones((1, 3, 2)), D), ValueError, "x .* 1 and 4"),
        (reflect, (np.ones((3, 4, 2)),), ValueError, "x .* must be 1 or 2"),
        (gate, (np.ones((4, 2)),), ValueError, "x .* at least 3 axes"),
        (gate, (X, "relu"), TypeError, "function must be callable.* got 'relu'"),
        (gate, (X, np.sum), ValueError, r"function .* \(3, 1, 1, 2\), got \(\)"),
        (random_rotation, ("seed",), TypeError, "rng .* got 'seed'"),
        (random_rotation, (-1,), ValueError, "rng .* got -1"),
    ],
)
def test_the_error_names_the_argument(function, arguments, error, message):
    with pytest.raises(error, match=f"^{message}"):
        function(*arguments)
