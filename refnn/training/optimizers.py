"""SGD and AdamW, with PyTorch's updates and defaults, as functions of a model and a state.

A state is a flat dict of arrays: "step", and buffers such as "exp_avg.linear1.weight". It starts
as {}. Half-precision parameters are updated in float32 and rounded, and their buffers are float32.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from refnn.core.arrays import Array, Arrays, read_only, real_array
from refnn.core.module import Module
from refnn.core.names import require_match
from refnn.kernels.traceable import cast
from refnn.layers import options

Model = TypeVar("Model", bound=Module)
Gradients: TypeAlias = Module | Mapping[str, Array]


def sgd(
    model: Model,
    grads: Gradients,
    state: Arrays,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
) -> tuple[Model, Arrays]:
    """The model and the state after one step of

    b = momentum b + g + weight_decay w        w = w − lr b
    """
    lr = options.non_negative("lr", lr)
    momentum = options.non_negative("momentum", momentum)
    weight_decay = options.non_negative("weight_decay", weight_decay)

    def update(step: int, w: Array, g: Array, b: Array | None = None) -> tuple[Array, ...]:
        g = g + weight_decay * w if weight_decay else g
        if b is None:
            return (w - lr * g,)
        b = momentum * b + g
        return w - lr * b, b

    # Once there is a buffer it stays, so that a schedule may take the momentum through zero.
    has_buffer = momentum or (isinstance(state, Mapping) and len(state) > 1)
    return _stepped(model, grads, state, update, ["momentum_buffer"] if has_buffer else [])


def adamw(
    model: Model,
    grads: Gradients,
    state: Arrays,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> tuple[Model, Arrays]:
    """The model and the state after step t of

    m = β₁ m + (1 − β₁) g        v = β₂ v + (1 − β₂) g²
    w = (1 − lr weight_decay) w − lr m̂ / (√v̂ + eps),  with m̂ = m / (1 − β₁ᵗ), v̂ = v / (1 − β₂ᵗ)
    """
    lr = options.non_negative("lr", lr)
    eps = options.non_negative("eps", eps)
    weight_decay = options.non_negative("weight_decay", weight_decay)
    if np.shape(betas) != (2,) or any(options.non_negative("betas", b) >= 1 for b in betas):
        raise ValueError(f"betas is {betas!r}; expected two numbers, each at least 0 and below 1")
    beta1, beta2 = map(float, betas)

    def update(step: int, w: Array, g: Array, m: Array, v: Array) -> tuple[Array, ...]:
        m = m + (1 - beta1) * (g - m)
        v = beta2 * v + (1 - beta2) * g * g
        scale = np.sqrt(v) / math.sqrt(1 - beta2**step) + eps
        return (1 - lr * weight_decay) * w - lr / (1 - beta1**step) * m / scale, m, v

    return _stepped(model, grads, state, update, ["exp_avg", "exp_avg_sq"])


def _stepped(
    model: Model,
    grads: Gradients,
    state: Arrays,
    update: Callable[..., tuple[Array, ...]],
    buffers: Sequence[str],
) -> tuple[Model, Arrays]:
    """Apply `update(step, w, g, *buffers) -> (w, *buffers)` to each parameter."""
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a refnn.Module")
    parameters = model.parameters()
    if not parameters:
        raise ValueError("model has no parameters; expected the module that init returns")
    gradients = _checked_gradients(grads, parameters)
    _check_state(state, parameters, buffers)
    step = int(state.get("step", 0)) + 1
    new_parameters, new_state = {}, {"step": np.array(step)}
    for name, w in parameters.items():
        working = np.promote_types(w.dtype, np.float32)
        keys = [f"{buffer}.{name}" for buffer in buffers]
        old = [state[key] if key in state else np.zeros(w.shape, working) for key in keys]
        with np.errstate(all="ignore"):  # as in PyTorch, NaN and ∞ just propagate
            new_w, *new = update(step, *(cast(x, working) for x in (w, gradients[name], *old)))
            new_parameters[name] = read_only(cast(new_w, w.dtype))
        new_state.update(zip(keys, new, strict=True))
    return model._holding(new_parameters), new_state


def _checked_gradients(grads: Gradients, parameters: Arrays) -> Arrays:
    if not isinstance(grads, Module | Mapping):
        raise TypeError(
            f"grads is a {type(grads).__name__}; expected a module from autograd.grad, "
            "or the dict from backward"
        )
    named = grads.parameters() if isinstance(grads, Module) else grads
    arrays = {name: real_array(g, f"the gradient of {name}") for name, g in named.items()}
    require_match(arrays, {name: w.shape for name, w in parameters.items()}, "model, in grads")
    return arrays


def _check_state(state: Arrays, parameters: Arrays, buffers: Sequence[str]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state is a {type(state).__name__}; expected {{}} for the first step, "
            "then the state that the last step returned"
        )
    if state.keys() - {"step"}:
        shapes = {f"{b}.{name}": w.shape for b in buffers for name, w in parameters.items()}
        require_match(state, {"step": (), **shapes}, "model and optimiser, in state")
    elif state and "exp_avg" in buffers:  # the bias correction would be for the wrong step
        raise ValueError("state holds a step but no averages; expected {} or a state from adamw")
