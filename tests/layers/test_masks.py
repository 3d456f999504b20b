"""What masks mean, and that padding reaches nothing else."""

import autograd
import numpy as np
import pytest

from tests.layers.helpers import PADDING, assert_close, assert_same, encoder_case

PADDED = np.array([[0, 0, 0, 1, 1], [1, 0, 1, 0, 0]], bool)


def test_boolean_additive_2d_and_3d_masks_agree():
    case = encoder_case(src_mask="bool").given(src_key_padding_mask=PADDED)
    mask = case.keywords["src_mask"]
    for other in (
        case.given(src_mask=np.where(mask, -np.inf, 0)),
        case.given(src_key_padding_mask=np.where(PADDED, -np.inf, 0)),
        case.given(src_mask=np.stack([mask] * 4)),
        case._replace(keywords={"src_mask": (mask | PADDED[:, None]).repeat(2, axis=0)}),
    ):
        assert_same(other.results(), case.results())


def test_is_causal_builds_its_mask_and_combines_with_padding():
    case = encoder_case(src_mask="causal").given(src_key_padding_mask=PADDED)
    explicit = case.options(is_causal=False).given(src_mask=~np.tri(5, dtype=bool))
    assert_same(case.results(), explicit.results())


def test_a_3d_mask_is_batch_major_and_added_after_scaling():
    case = encoder_case(src_mask="float 3-D", nhead=4)
    steps = case.layer.intermediates(case.x, **case.keywords)
    for b, h in np.ndindex(2, 4):
        added = case.keywords["src_mask"][b * 4 + h]
        assert_same(steps["mask"][b, h], steps["scores"][b, h] + added)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mask_dtype", [np.float16, np.float32, np.float64])
def test_two_masks_of_finfo_min_combine_without_a_warning(dtype, mask_dtype):
    case = encoder_case(dtype=dtype).given(src_mask=np.eye(5) > 0, src_key_padding_mask=PADDED)
    lowest = {name: mask * np.finfo(mask_dtype).min for name, mask in case.keywords.items()}
    assert_same(case.given(**lowest).results(), case.results())


def test_a_row_of_finfo_min_is_uniform_also_when_the_mask_is_wider_than_the_layer():
    case = encoder_case(dtype="float32")
    weights = case.layer.intermediates(case.x, np.full((5, 5), np.finfo(float).min))["softmax"]
    assert (weights == np.float32(0.2)).all()


def test_a_query_with_no_key_attends_to_nothing():
    case = encoder_case(src_mask="causal").given(src_key_padding_mask=PADDED)
    steps = case.layer.intermediates(case.x, **case.keywords)
    assert not steps["softmax"][1, :, 0].any()
    assert_same(steps["out_proj"][1, 0], case.layer.parameters()["self_attn.out_proj.bias"])
    for each in case, case.given(src_key_padding_mask=np.ones((2, 5), bool)):
        for results in each.results(), each.hessian_product():
            assert all(np.isfinite(array).all() for array in results.values())


def test_a_learned_mask_may_be_positional_or_a_keyword():
    case = encoder_case(src_mask="float")
    layer, mask = case.layer, case.keywords["src_mask"]
    positional = autograd.grad(lambda m: (layer(case.x, m) * case.dy).sum())(mask)
    assert_same(positional, case.gradients()["src_mask"])


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf, 1e30, -3e38, 0])
@pytest.mark.parametrize("blocked", [True, -np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_padding_changes_no_bit_of_other_outputs_or_of_gradients(junk, blocked, dtype, norm_first):
    if blocked == np.finfo(np.float32).min and junk == -3e38:
        junk = -1e35  # a finite mask is only added, so it must outweigh the scores
    case = encoder_case(dtype=dtype, norm_first=norm_first, layer_norm_eps=0, activation="gelu")
    mask = PADDED if blocked is True else np.where(PADDED, blocked, 0)
    case = case.given(src_key_padding_mask=mask, training=True, rng=0)
    case = case._replace(dy=case.dy * ~PADDED[..., None])
    dirty = case._replace(x=np.where(PADDED[..., None], junk, case.x))
    got, expected = dirty.results(), case.results()
    assert_same(dirty.output(), got["y"])
    assert_same(got.pop("y")[~PADDED], expected.pop("y")[~PADDED])
    assert_same(got, expected)


def test_nan_padding_changes_no_second_derivative():
    case = encoder_case(activation="gelu").given(src_key_padding_mask=PADDED)
    case = case._replace(dy=case.dy * ~PADDED[..., None])
    dirty = case._replace(x=np.where(PADDED[..., None], np.nan, case.x))
    assert_close(dirty.hessian_product(), case.hessian_product())


def test_nan_outside_padding_is_not_hidden_and_stays_in_its_sequence():
    case = encoder_case().given(src_key_padding_mask=PADDED)
    x = case.x.copy()
    x[0, 0, 0] = np.nan
    y = case._replace(x=x).output()
    assert np.isnan(y[0]).all()
    assert_same(y[1], case.output()[1])


def test_padding_equals_truncation():
    case = encoder_case()
    y = case.layer(case.x, **{PADDING: PADDED})
    for b in range(2):
        assert_close(y[b, ~PADDED[b]], case.layer(case.x[None, b, ~PADDED[b]])[0])
