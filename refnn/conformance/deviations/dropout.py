"""Deviations of dropout."""

import functools
from collections.abc import Callable

import numpy as np

from refnn.conformance.deviations import tools
from refnn.conformance.reference import Setup
from refnn.core.arrays import Array
from refnn.kernels.dropout import DROPOUT, Drop, dropout_forward
from refnn.kernels.steps import Step

SITES = ("attention_dropout", "dropout1", "activation_dropout", "dropout2")
deviation = functools.partial(tools.deviation, shows_in="dropout")


def _dropped(x: Array, drop: Drop) -> Array:
    return dropout_forward(x, drop)[0]


def _drop_with(
    setup: Setup, sites: tuple[str, ...], drop_out: Callable[[Array, Drop], Array]
) -> None:
    # No property takes gradients with dropout on.
    step = Step(lambda x, drop: (drop_out(x, drop) if drop.rate else x, None), DROPOUT.backward)
    setup.steps |= dict.fromkeys(sites, step)


def _omit(setup: Setup, *sites: str) -> None:
    _drop_with(setup, sites, lambda x, drop: x)


@deviation("dropout left on in inference")
def dropout_in_inference(setup: Setup) -> None:
    setup.training = True


@deviation("dropout on the attention weights left on in inference")
def attention_dropout_in_inference(setup: Setup) -> None:
    if not setup.training:
        setup.training = True
        _omit(setup, *SITES[1:])


@deviation("dropout that does not divide by 1 − p")
def dropout_not_rescaled(setup: Setup) -> None:
    _drop_with(setup, SITES, lambda x, drop: _dropped(x, drop) * (1 - drop.rate))


@deviation("dropout on the attention weights that does not divide by 1 − p")
def attention_dropout_not_rescaled(setup: Setup) -> None:
    _drop_with(setup, SITES[:1], lambda x, drop: _dropped(x, drop) * (1 - drop.rate))


@deviation("dropout that divides by p, not by 1 − p")
def dropout_scaled_by_rate(setup: Setup) -> None:
    _drop_with(setup, SITES, lambda x, drop: _dropped(x, drop) * ((1 - drop.rate) / drop.rate))


@deviation("p taken as the probability of keeping an element")
def dropout_rate_is_keep(setup: Setup) -> None:
    _drop_with(setup, SITES, lambda x, drop: _dropped(x, drop._replace(rate=1 - drop.rate)))


@deviation("the softmax's normaliser computed after dropping")
def normalized_after_dropout(setup: Setup) -> None:
    def drop_out(weights: Array, drop: Drop) -> Array:
        kept = _dropped(weights, drop)
        total = kept.sum(-1, keepdims=True)
        return kept / (total + (total == 0))

    _drop_with(setup, SITES[:1], drop_out)


@deviation("one attention dropout mask shared by all heads")
def dropout_shared_across_heads(setup: Setup) -> None:
    _drop_with(setup, SITES[:1], lambda x, drop: x * _dropped(np.ones_like(x[:, :1]), drop))


@deviation("one attention dropout mask shared by the whole batch and all heads, as in Flax")
def dropout_shared_across_batch(setup: Setup) -> None:
    _drop_with(setup, SITES[:1], lambda x, drop: x * _dropped(np.ones_like(x[:1, :1]), drop))


@deviation("dropout before the activation, not after it")
def dropout_before_activation(setup: Setup) -> None:
    activation = setup.steps["activation"]
    setup.steps["activation"] = Step(lambda x: (x, None), lambda _, dy: dy)
    setup.steps["activation_dropout"] = Step(
        lambda x, drop: activation.forward(_dropped(x, drop)), activation.backward
    )


@deviation("no dropout on the attention weights")
def no_dropout_on_weights(setup: Setup) -> None:
    _omit(setup, "attention_dropout")


@deviation("no dropout after attention")
def no_dropout_after_attention(setup: Setup) -> None:
    _omit(setup, "dropout1")


@deviation("no dropout after the activation")
def no_dropout_after_activation(setup: Setup) -> None:
    _omit(setup, "activation_dropout")


@deviation("no dropout after the feed-forward block")
def no_dropout_after_feed_forward(setup: Setup) -> None:
    _omit(setup, "dropout2")
