"""SGD and AdamW, with PyTorch's updates and defaults, as functions of a model and a state.

A state is a flat dict of arrays: "step", and buffers such as "exp_avg.linear1.weight". It starts
as {}. Half-precision parameters are updated in float32 and rounded, and their buffers are float32.
A frozen parameter counts the steps that it sat out, so that it resumes as PyTorch's does.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from refnn.core import tree
from refnn.core.arrays import Array, Arrays, read_only, real_array
from refnn.core.module import Module
from refnn.core.names import require_match
from refnn.execution.tracing import cast, constant
from refnn.layers import options

Model = TypeVar("Model", bound=Module)
Gradients: TypeAlias = Module | Mapping[str, Array]
Grads = TypeVar("Grads", bound=Gradients)
Decay: TypeAlias = float | Callable[[str], float]  # or a function of a parameter's name
_SKIPPED = "skipped."


def sgd(
    model: Model,
    grads: Gradients,
    state: Arrays,
    *,
    lr: float = 1e-3,
    momentum: float = 0.0,
    weight_decay: Decay = 0.0,
) -> tuple[Model, Arrays]:
    """The model and the state after one step of

    b = momentum b + g + weight_decay w        w = w − lr b
    """
    lr = options.non_negative("lr", lr)
    momentum = options.non_negative("momentum", momentum)

    def update(
        step: int, decay: float, w: Array, g: Array, b: Array | None = None
    ) -> tuple[Array, ...]:
        g = g + decay * w if decay else g
        if b is None:
            return (w - lr * g,)
        b = momentum * b + g
        return w - lr * b, b

    # Once there is a buffer it stays, so that a schedule may take the momentum through zero.
    has_buffer = momentum or (isinstance(state, Mapping) and any(map(_is_buffer, state)))
    return _stepped(
        model, grads, state, update, weight_decay, ["momentum_buffer"] if has_buffer else []
    )


def adamw(
    model: Model,
    grads: Gradients,
    state: Arrays,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: Decay = 1e-2,
) -> tuple[Model, Arrays]:
    """The model and the state after step t of

    m = β₁ m + (1 − β₁) g        v = β₂ v + (1 − β₂) g²
    w = (1 − lr weight_decay) w − lr m̂ / (√v̂ + eps),  with m̂ = m / (1 − β₁ᵗ), v̂ = v / (1 − β₂ᵗ)
    """
    lr = options.non_negative("lr", lr)
    eps = options.non_negative("eps", eps)
    if np.shape(betas) != (2,) or any(options.non_negative("betas", b) >= 1 for b in betas):
        raise ValueError(f"betas is {betas!r}; expected two numbers, each at least 0 and below 1")
    beta1, beta2 = map(float, betas)

    def update(
        step: int, decay: float, w: Array, g: Array, m: Array, v: Array
    ) -> tuple[Array, ...]:
        m = m + (1 - beta1) * (g - m)
        v = beta2 * v + (1 - beta2) * g * g
        root = math.sqrt(1 - beta2**step)  # on the numbers, which saves a pass over the array
        change = lr * root / (1 - beta1**step) * m / (np.sqrt(v) + eps * root)
        return (1 - lr * decay) * w - change, m, v

    return _stepped(model, grads, state, update, weight_decay, ["exp_avg", "exp_avg_sq"])


def clip_by_global_norm(grads: Grads, limit: float) -> Grads:
    """The gradients, scaled together so that their Euclidean norm is at most `limit`."""
    if limit != math.inf:
        limit = options.non_negative("limit", limit)
    arrays = _named(grads)
    # In units of the largest entry, so that no square overflows.
    peak = max((float(np.abs(constant(g)).max(initial=0)) for g in arrays.values()), default=0)
    if not all(np.isfinite(constant(g)).all() for g in arrays.values()):
        raise ValueError("grads holds NaN or infinity; expected finite gradients")
    wide = {name: cast(g, np.float64) for name, g in arrays.items()}
    norm = peak and peak * sum(((g / peak) ** 2).sum() for g in wide.values()) ** 0.5
    if norm <= limit:
        return grads
    clipped: Any = {name: cast(wide[name] * (limit / norm), g.dtype) for name, g in arrays.items()}
    return grads.updated(clipped) if isinstance(grads, Module) else clipped


def trainable(model: Module) -> Arrays:
    """The parameters that are not frozen."""
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a refnn.Module")
    if not (parts := [(at, part) for at, part in tree.walk(model) if part._own]):
        raise ValueError("model has no parameters; expected the module that init returns")
    return {at + n: part._own[n] for at, part in parts for n in part._trainable()}


@np.errstate(all="ignore")  # as in PyTorch, NaN and ∞ just propagate
def _stepped(
    model: Model,
    grads: Gradients,
    state: Arrays,
    update: Callable[..., tuple[Array, ...]],
    weight_decay: Decay,
    buffers: Sequence[str],
) -> tuple[Model, Arrays]:
    """Apply `update(step, decay, w, g, *buffers) -> (w, *buffers)` to each parameter."""
    moving, parameters, gradients = trainable(model), model.parameters(), _named(grads)
    tree.require_no_twins(model)
    require_match(gradients, {name: w.shape for name, w in parameters.items()}, "model, in grads")
    _check_state(state, parameters, buffers)
    step = int(state.get("step", 0)) + 1
    new_state = {**state, "step": np.array(step)}
    for name, w in parameters.items():
        skipped = int(state.get(_SKIPPED + name, 0))
        if name not in moving:
            new_state[_SKIPPED + name] = np.array(skipped + 1)
            continue
        decay = weight_decay(name) if callable(weight_decay) else weight_decay
        decay = options.non_negative("weight_decay", decay)
        working = np.promote_types(w.dtype, np.float32)
        keys = [f"{buffer}.{name}" for buffer in buffers]
        old = [state[key] if key in state else np.zeros(w.shape, working) for key in keys]
        arrays = [x if x.dtype is working else cast(x, working) for x in (w, gradients[name], *old)]
        new_w, *new = update(step - skipped, decay, *arrays)
        parameters[name] = read_only(cast(new_w, w.dtype))
        new_state.update(zip(keys, new, strict=True))
    return model._holding(parameters), new_state


def _named(grads: Gradients) -> Arrays:
    if not isinstance(grads, Module | Mapping):
        raise TypeError(
            f"grads is a {type(grads).__name__}; expected a module from autograd.grad, "
            "or the dict from backward"
        )
    named = grads.parameters() if isinstance(grads, Module) else grads
    return {name: real_array(g, f"the gradient of {name}") for name, g in named.items()}


def _is_buffer(key: str) -> bool:
    return key != "step" and not key.startswith(_SKIPPED)


def _check_state(state: Arrays, parameters: Arrays, buffers: Sequence[str]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state is a {type(state).__name__}; expected {{}} for the first step, "
            "then the state that the last step returned"
        )
    step = state.get("step", 0)
    moved = {n: w for n, w in parameters.items() if state.get(_SKIPPED + n, 0) != step}
    if held := {key: state[key] for key in filter(_is_buffer, state)}:
        shapes = {f"{b}.{name}": w.shape for b in buffers for name, w in moved.items()}
        require_match(held, shapes, "model and optimiser, in state")
    elif moved and "exp_avg" in buffers:  # the bias correction would be for the wrong step
        raise ValueError("state holds a step but no averages; expected {} or a state from adamw")
