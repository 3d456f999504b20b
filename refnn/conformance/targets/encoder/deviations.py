"""Deviations in how the encoder joins its steps, and options that it does not honour."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refnn.conformance.judging.reference import Setup
from refnn.conformance.targets.encoder.target import DROPOUT_SITES, TARGET
from refnn.conformance.targets.shared import deviation as tools
from refnn.conformance.targets.shared.deviation import (
    after,
    before,
    change,
    sibling,
    tie,
    wrong_backward,
)
from refnn.conformance.targets.shared.dropout import SKIP
from refnn.core.arrays import Array, Arrays
from refnn.kernels.attention import ATTENTION
from refnn.kernels.steps import Step

deviation = functools.partial(tools.deviation, "encoder")


@deviation("pre-norm and post-norm swapped")
def norm_order_swapped(setup: Setup) -> None:
    change(setup, norm_first=not setup.case.config.norm_first)


@deviation("norm_first ignored: always post-norm", lacks=True)
def always_post_norm(setup: Setup) -> None:
    change(setup, norm_first=False)


@deviation("norm_first ignored: always pre-norm", lacks=True)
def always_pre_norm(setup: Setup) -> None:
    change(setup, norm_first=True)


def _skip_from(setup: Setup, source: str, residual: str, is_output: bool) -> None:
    """The residual adds the output of the earlier step `source`, or its first input."""
    step, passed = setup.steps[source], {}

    def forward(*inputs: Any) -> tuple[Array, Any]:
        y, saved = step.forward(*inputs)
        passed["value"] = y if is_output else inputs[0]
        return y, saved

    def backward(saved: Any, dy: Array) -> Any:
        dx, *others = step.backward(saved, dy + passed["dy"] if is_output else dy)
        return (dx if is_output else dx + passed["dy"], *others)

    def residual_backward(_: None, dy: Array) -> tuple[Array, Array]:
        passed["dy"] = dy
        return 0 * dy, dy

    setup.steps[source] = Step(forward, backward)
    setup.steps[residual] = Step(
        lambda _, branch: (passed["value"] + branch, None), residual_backward
    )


@deviation("the pre-norm residual taken after the norm, not before it", step="residual")
def residual_after_norm(setup: Setup, site: str) -> None:
    if getattr(setup.case.config, "norm_first", False):
        _skip_from(setup, sibling(site, "norm" + site[-1]), site, True)


@deviation("the second post-norm residual taken before norm1, not after it")
def residual_before_norm(setup: Setup) -> None:
    if not setup.case.config.norm_first:
        _skip_from(setup, "norm1", "residual2", False)


@deviation("the second residual taken from the layer's input")
def second_residual_from_input(setup: Setup) -> None:
    _skip_from(setup, "residual1", "residual2", False)


def _zeroing(name: str, text: str, step: str, position: int) -> None:
    deviation(text, name, step=step)(
        lambda setup, site: before(setup, site, lambda x: 0 * x, position)
    )


_zeroing("attention_residual_omitted", "no residual connection around attention", "residual1", 0)
_zeroing(
    "feed_forward_residual_omitted",
    "no residual connection around the feed-forward block",
    "residual2",
    0,
)
_zeroing("in_proj_bias_omitted", "the query, key and value biases left out", "in_proj", 2)
_zeroing(
    "out_proj_bias_omitted", "the bias of attention's output projection left out", "out_proj", 2
)


@deviation("the residual's input multiplied by {number}", step="residual", fitted=(0.5, 2.0))
def residual_scaled(setup: Setup, site: str, factor: float) -> None:
    before(setup, site, lambda x: x * factor)


@deviation(
    "no gradient through the residual connection around attention",
    step="residual1",
    shows_in="gradients",
)
def residual_gradient_dropped(setup: Setup, site: str) -> None:
    wrong_backward(setup, site, lambda dx, dbranch: (0 * dx, dbranch))


@deviation("the weight of attention's output projection transposed", step="out_proj")
def out_proj_transposed(setup: Setup, site: str) -> None:
    before(setup, site, lambda weight: weight.T, position=1)


@deviation("norm1's parameters used in both layer norms")
def norm1_used_twice(setup: Setup) -> None:
    tie(setup, {f"params.norm2.{part}": f"params.norm1.{part}" for part in ("weight", "bias")})


@deviation("norm2's parameters used in both layer norms")
def norm2_used_twice(setup: Setup) -> None:
    tie(setup, {f"params.norm1.{part}": f"params.norm2.{part}" for part in ("weight", "bias")})


@deviation("the parameters of norm1 and norm2 swapped")
def norms_swapped(setup: Setup) -> None:
    tie(
        setup,
        {
            f"params.norm{a}.{part}": f"params.norm{b}.{part}"
            for a, b in ("12", "21")
            for part in ("weight", "bias")
        },
    )


def _sizes(setup: Setup) -> tuple[int, int]:
    """The number of heads, and their size."""
    return setup.case.config.nhead, setup.case.x.shape[-1] // setup.case.config.nhead


def _split_interleaved(setup: Setup) -> Array:
    nhead, size = _sizes(setup)
    return np.arange(3 * nhead * size).reshape(3, size, nhead).swapaxes(1, 2).ravel()


@deviation("heads split as (head size, head), not (head, head size)")
def heads_interleaved(setup: Setup) -> None:
    heads_split_interleaved(setup)
    heads_merged_interleaved(setup)


@deviation("heads split as (head size, head), but joined as (head, head size)")
def heads_split_interleaved(setup: Setup) -> None:
    order = _split_interleaved(setup)
    after(setup, "in_proj", lambda qkv: qkv[..., order])


@deviation("heads joined as (head size, head), but split as (head, head size)")
def heads_merged_interleaved(setup: Setup) -> None:
    order = np.argsort(_split_interleaved(setup)[: setup.case.x.shape[-1]])
    before(setup, "out_proj", lambda merged: merged[..., order])


@deviation("the input projection read as (head, q k v), not (q k v, head)")
def qkv_packed_by_head(setup: Setup) -> None:
    nhead, size = _sizes(setup)
    order = np.arange(3 * nhead * size).reshape(nhead, 3, size).swapaxes(0, 1).ravel()
    after(setup, "in_proj", lambda qkv: qkv[..., order])


@deviation(
    "the input projection's thirds read as {number}, not q k v",
    step="in_proj",
    numbers=("q v k", "k v q", "v q k", "v k q", "q k k", "q q v", "q v v"),
)
def qkv_reordered(setup: Setup, site: str, order: str) -> None:
    thirds = ["qkv".index(name) for name in order.split()]
    after(
        setup, site, lambda qkv: qkv[..., np.arange(qkv.shape[-1]).reshape(3, -1)[thirds].ravel()]
    )


def _third(
    name: str,
    text: str,
    edit: Callable[[Setup, str, Callable[[Array], Array]], None],
    **traits: Any,
) -> None:
    for n, third in enumerate(("query", "key", "value")):

        def scaled(setup: Setup, site: str, factor: float, n: int = n) -> None:
            edit(
                setup,
                site,
                lambda x: (
                    x
                    * np.where(np.arange(x.shape[-1]) * 3 // x.shape[-1] == n, factor, 1).astype(
                        x.dtype
                    )
                ),
            )

        # The softmax undoes a bias of the keys.
        if (name, third) != ("bias", "key"):
            deviation(
                text.format(third) + " multiplied by {number}",
                f"{third}_{name}_scaled",
                step="in_proj",
                fitted=(0.5, 2.0),
                **traits,
            )(scaled)


def _gradient_through(setup: Setup, site: str, formula: Callable[[Array], Array]) -> None:
    step = setup.steps[site]
    setup.steps[site] = Step(
        step.forward,
        lambda saved, dy: (step.backward(saved, formula(dy))[0], *step.backward(saved, dy)[1:]),
    )


_third("bias", "the {} bias", lambda setup, site, formula: before(setup, site, formula, 2))
_third("projection", "the {} projection", after, rank=3)
_third(
    "path",
    "the input's gradient through the {} projection",
    _gradient_through,
    shows_in="gradients",
)


def _plain_order(setup: Setup) -> Array:
    """For each position in (sequence, feature), where a plain reshape takes its value from."""
    (_, length, width), (nhead, size) = setup.case.x.shape, _sizes(setup)
    return np.arange(length * width).reshape(nhead, length, size).swapaxes(0, 1).ravel()


@deviation("heads split and merged by a plain reshape, with no transpose")
def heads_reshaped_without_transpose(setup: Setup) -> None:
    (batch, length, width), order = setup.case.x.shape, _plain_order(setup)

    def split(qkv: Array) -> Array:
        thirds = (
            qkv.reshape(batch, length, 3, width).swapaxes(1, 2).reshape(batch, 3, length * width)
        )
        return thirds[..., order].reshape(batch, 3, length, width).swapaxes(1, 2).reshape(qkv.shape)

    after(setup, "in_proj", split)
    heads_merged_without_transpose(setup)


@deviation("heads merged by a plain reshape, with no transpose")
def heads_merged_without_transpose(setup: Setup) -> None:
    order = np.argsort(_plain_order(setup))
    before(
        setup,
        "out_proj",
        lambda out: out.reshape(len(out), len(order))[:, order].reshape(out.shape),
    )


def _editing_results(
    name: str, text: str, shows_in: str, edit: Callable[[Setup, Arrays], Any]
) -> None:
    deviation(text, name, shows_in=shows_in)(
        lambda setup: setup.afterwards.append(functools.partial(edit, setup))
    )


def _averaged(setup: Setup, results: Arrays) -> None:
    results.update(
        {n: g / max(len(setup.case.x), 1) for n, g in results.items() if n.startswith("grads.")}
    )


def _transposed(setup: Setup, results: Arrays) -> None:
    results.update({n: g.T for n, g in results.items() if n.endswith("in_proj_weight")})


def _zeroed(setup: Setup, results: Arrays) -> None:
    results.update(
        {
            n: np.where(TARGET.padded(setup.case)[..., None], 0, y)
            for n, y in results.items()
            if n == "y"
        }
    )


_editing_results(
    "gradients_averaged",
    "the parameters' gradients averaged over the batch, not summed",
    "gradients",
    _averaged,
)
_editing_results(
    "gradient_missing",
    "a parameter's gradient missing",
    "contract",
    lambda _, results: results.pop("grads.linear1.weight", None),
)
_editing_results(
    "weight_gradient_transposed", "a weight's gradient transposed", "contract", _transposed
)
_editing_results(
    "padded_outputs_zeroed", "zeros as the output at padded positions", "edge", _zeroed
)


@deviation("padding hidden by zero weights alone, so that NaN or ∞ there spreads", shows_in="edge")
def padding_leaks(setup: Setup) -> None:
    case = setup.case
    if case.src_key_padding_mask is not None and case.x.size:
        hidden = TARGET.blocked(case)
        bias = sum(
            np.where(m > -6e4, m, 0)
            for m in (
                None if case.src_mask is None else TARGET.per_head(case, case.src_mask),
                case.src_key_padding_mask[:, None, None],
            )
            if m is not None and m.dtype != bool
        )
        mask = np.where(hidden, -np.inf, bias).reshape(-1, *hidden.shape[2:])
        change(setup, src_mask=mask, src_key_padding_mask=None, is_causal=False)
        setup.steps["attention"] = Step(*ATTENTION)  # without the guards of execution


@deviation("dropout before the activation, not after it", shows_in="dropout")
def dropout_before_activation(setup: Setup) -> None:
    activation, dropout = setup.steps["activation"], setup.steps["activation_dropout"]

    def forward(x: Array, drop: Any) -> tuple[Array, Any]:
        dropped, kept = dropout.forward(x, drop)
        y, saved = activation.forward(dropped)
        return y, (kept, saved)

    setup.steps["activation"] = SKIP
    setup.steps["activation_dropout"] = Step(
        forward, lambda s, dy: dropout.backward(s[0], activation.backward(s[1], dy))
    )


for _site, _words in (
    ("after_attention", "attention"),
    ("after_activation", "the activation"),
    ("after_feed_forward", "the feed-forward block"),
):
    deviation(
        f"no dropout after {_words}",
        f"no_dropout_{_site}",
        shows_in="dropout",
        step=DROPOUT_SITES[_site],
    )(lambda setup, site: setup.steps.update({site: SKIP}))
