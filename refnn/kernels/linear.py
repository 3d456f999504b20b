"""The linear map, with PyTorch's (out, in) weight.

forward     y  = x Wᵀ + b
backward    dx = dy W        dW = dyᵀ x        db = Σ_tokens dy
"""

from refnn.execution.tracing import Array, as_rows, token_sum
from refnn.kernels.steps import Step

Saved = tuple[Array, Array, bool]


def linear_forward(x: Array, weight: Array, bias: Array | None) -> tuple[Array, Saved]:
    rows = as_rows(x)  # (tokens, in): one large product is faster than one for each sequence
    y = rows @ weight.T  # (tokens, out)
    if bias is not None:
        y += bias
    return y.reshape(*x.shape[:-1], len(weight)), (rows, weight, bias is not None)


def linear_backward(saved: Saved, dy: Array) -> tuple[Array, Array, Array | None]:
    rows, weight, has_bias = saved
    drows = as_rows(dy)  # (tokens, out)
    dx = drows @ weight  # (tokens, in)
    dweight = drows.T @ rows  # (out, in)
    dbias = token_sum(drows) if has_bias else None  # (out,)
    return dx.reshape(*dy.shape[:-1], weight.shape[1]), dweight, dbias


LINEAR = Step(linear_forward, linear_backward)
