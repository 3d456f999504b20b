"""The action of O(3) on features: Wigner matrices, rotation and point inversion."""

from typing import Any

import autograd.numpy as anp
import numpy as np
from numpy.typing import ArrayLike

from refnn.execution.tracing import Array, cast, constant
from refnn.irreps._arrays import to_float64
from refnn.irreps.coupling import coefficients
from refnn.irreps.layout import blocks, checked_max_degree, components_of, layout_of

# The largest entry of |R R^T - I| that passes. The default admits a rotation that was once held
# in float32, or written with five decimals.
_ORTHOGONALITY_TOLERANCE = {"default": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def random_rotation(rng: Any) -> Array:
    """Draw a (3, 3) rotation from the Haar measure. `rng` is what `default_rng` takes.

    A normalised Gaussian quaternion (w, u) is uniform on the 3-sphere, so its rotation
    (w**2 - u.u) I + 2 u u^T + 2 w [u]x is uniform on SO(3).
    """
    try:
        generator = np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        problem = f"rng must be a non-negative seed, a NumPy Generator or None, got {rng!r}"
        raise type(error)(problem) from error
    quaternion = generator.standard_normal(4)
    quaternion /= np.linalg.norm(quaternion)
    w, u = quaternion[0], quaternion[1:]
    cross_with_u = np.cross(np.eye(3), u)  # [u]x
    rot: Array = (w * w - u @ u) * np.eye(3) + 2 * np.outer(u, u) + 2 * w * cross_with_u
    return rot


def wigner_d(rot: ArrayLike, max_degree: int) -> Array:
    """Return the block-diagonal D with Y(v) D = Y(v rot): (..., 3, 3) -> (..., N, N).

    N is (max_degree+1)**2. The blocks are D[0] = 1, D[1] = rot and

        D[l] = sum over i, j of rot[i, j] C[i]^T D[l-1] C[j],

    where C picks degree l out of the product of degrees 1 and l - 1. C has orthonormal columns,
    so a step never amplifies an error, and rounding errors only add up.
    """
    max_degree = checked_max_degree(max_degree)
    rot, dtype = to_float64(rot, "rot")
    _check_rotation(constant(rot), dtype.name)

    by_degree = [1 + 0 * rot[..., :1, :1], rot]  # 0 * rot keeps degree 0 in autograd's trace
    for degree in range(2, max_degree + 1):
        coupling = coefficients(1, degree - 1, degree)  # (3, 2l - 1, 2l + 1)
        turned = anp.tensordot(rot, coupling, axes=1)  # (..., 3, 2l - 1, 2l + 1), summed over j
        terms = coupling.swapaxes(1, 2) @ (by_degree[-1][..., None, :, :] @ turned)
        by_degree.append(anp.sum(terms, axis=-3))  # (..., 2l + 1, 2l + 1), summed over i
    return cast(_block_diagonal(by_degree[: max_degree + 1]), dtype)


def rotate(x: ArrayLike, d: ArrayLike) -> Array:
    """Return y[..., p, m, f] = sum over n of x[..., p, n, f] d[..., n, m], in the dtype of `x`.

    `x` is (..., P, N, F). `d` comes from `wigner_d`: one (N, N) matrix, or (..., N, N) with the
    leading axes of `x`.
    """
    x, dtype = to_float64(x, "x")
    d, _ = to_float64(d, "d")
    _, max_degree = layout_of(x.shape)
    single = (x.shape[-2], x.shape[-2])
    batched = (*x.shape[:-3], *single)
    if d.shape not in (single, batched):
        expected = f"{single}" if single == batched else f"{single} or {batched}"
        raise ValueError(
            f"d must have shape {expected} for x of shape {x.shape}, got {d.shape}; "
            f"make it with wigner_d(rot, {max_degree})"
        )
    transposed = anp.swapaxes(d, -1, -2)[..., None, :, :]  # (..., 1, N, N): both parities alike
    return cast(transposed @ x, dtype)


def reflect(x: ArrayLike) -> Array:
    """Apply the point inversion v -> -v to `x` (..., P, N, F): negate the blocks of odd parity."""
    x, dtype = to_float64(x, "x")
    parities, max_degree = layout_of(x.shape)
    signs = np.ones((parities, x.shape[-2], 1))
    for block in blocks(parities, max_degree):
        if block.sign < 0:
            signs[block.parity, block.components] = -1
    return cast(x * signs, dtype)


def _check_rotation(rot: Array, dtype_name: str) -> None:
    if rot.shape[-2:] != (3, 3):
        raise ValueError(f"rot must have shape (..., 3, 3), got {rot.shape}")
    if not np.isfinite(rot).all():
        raise ValueError("rot must be a rotation, got a matrix with NaN or infinite entries")
    tolerance = _ORTHOGONALITY_TOLERANCE.get(dtype_name, _ORTHOGONALITY_TOLERANCE["default"])
    with np.errstate(over="ignore", invalid="ignore"):  # huge entries get the error below
        defect = np.abs(rot @ rot.swapaxes(-1, -2) - np.eye(3)).max(initial=0)
    if not defect <= tolerance:
        raise ValueError(
            f"rot must be a rotation, with rot @ rot.T within {tolerance:g} of the identity, "
            f"got a matrix that is off by {defect:.2g}"
        )
    if (np.linalg.det(rot) < 0).any():
        raise ValueError(
            "rot must be a rotation, with determinant +1, got determinant -1; "
            "to mirror features, use reflect(rotate(x, wigner_d(-rot, max_degree)))"
        )


def _block_diagonal(by_degree: list[Array]) -> Array:
    """Assemble the blocks by concatenation, since autograd cannot trace an assignment."""
    size = len(by_degree) ** 2
    rows = []
    for degree, block in enumerate(by_degree):
        components = components_of(degree)
        left = np.zeros((*block.shape[:-1], components.start))
        right = np.zeros((*block.shape[:-1], size - components.stop))
        rows.append(anp.concatenate([left, block, right], axis=-1))  # (..., 2l + 1, N)
    matrix: Array = anp.concatenate(rows, axis=-2)
    return matrix
