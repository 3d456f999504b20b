"""The correct backends agree with PyTorch and e3x, and no faulty backend is vacuous."""

import copy
import functools

import numpy as np
import pytest

from tests.ports import CORRECT, FAULTY
from tests.ports.cases import dense_case, encoder_case
from tests.ports.numerics import round_to

EPS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
Plain = CORRECT["plain"]

ENCODER_OPTIONS = [
    {"activation": "relu", "dead_units": 2, "dropout": 0.3},
    {"norm_first": True, "mask": "float3d", "padding": True, "layer_norm_eps": 0.1},
    {"bias": False, "is_causal": True, "padding": True, "shape": (2, 37, 12), "nhead": 3},
    {"bias": False, "norm_first": True, "mask": "bool3d", "nhead": 4},
    {"mask": "window", "shape": (1, 40, 8), "nhead": 1},
    {"mask": "float2d"},
    {"shape": (2, 1, 8)},
]
DENSE_OPTIONS = [{}, {"planes": 1, "batch": (), "use_bias": False}, {"batch": (2, 3), "degree": 0}]

# Options of the case on which a fault shows, where the default case does not do.
WITNESSES = {
    "softmax_without_shift": {"gain": 40},
    "clamped_scores": {"gain": 20},
    "weak_mask_fill": {"gain": 20, "mask": "bool2d"},
    "eps_outside_root": {"layer_norm_eps": 0.1, "norm_first": True, "gain": 0.1},
    "fixed_eps": {"layer_norm_eps": 0.5},
    "relu_grad_open_at_zero": {"activation": "relu", "dead_units": 2},
    "recompute_without_padding": {"padding": True},
    "key_remainder_dropped": {"shape": (1, 45, 8)},
    "key_remainder_unmasked": {"shape": (1, 65, 8)},
    "accumulator_not_rescaled": {"shape": (1, 100, 8)},
    "blocked_first_tile": {"shape": (1, 40, 8), "mask": "window"},
    "query_grad_last_tile": {"shape": (1, 129, 8)},
    "causal_local_indices": {"shape": (1, 70, 8), "is_causal": True},
    "norm_statistics_one_block": {"shape": (2, 6, 192)},
    "hidden_remainder_dropped": {"dim_feedforward": 80},
    "scale_from_padded_head": {"shape": (2, 6, 80)},
    "padding_wraps_after_eight": {"shape": (10, 6, 8), "padding": True},
    "heads_past_eight_unwritten": {"shape": (2, 6, 24), "nhead": 12},
    "weight_grad_remainder_dropped": {"shape": (8, 20, 8)},
    "dense_degree_table_ends": {"degree": 5},
    "dense_input_remainder_dropped": {"width": 40},
    "dense_bias_local_index": {"features": 70},
    "dense_kernel_grad_first_tile": {"batch": (30,)},
    "causal_ignores_padding": {"is_causal": True, "padding": True},
    "padding_as_lengths": {"padding": True},
    "padding_replaces_head_mask": {"mask": "bool3d", "padding": True},
    "padding_cast_to_float": {"mask": "float2d", "padding": True},
    "head_major_mask": {"mask": "bool3d"},
    "first_head_mask": {"mask": "bool3d"},
    "float_mask_scaled": {"mask": "float2d"},
    "float_mask_thresholded": {"mask": "float2d"},
    "float_matrix_mask_transposed": {"mask": "float2d"},
    "pre_norm_residual_normalised": {"norm_first": True},
    "bias_free_pre_norm_is_rms": {"norm_first": True, "bias": False},
    "bias_free_gelu_is_relu": {"bias": False},
    "dense_square_kernel_transposed": {"features": 5},
    "dense_batch_axes_swapped": {"batch": (2, 3)},
    "dropout_in_evaluation": {"dropout": 0.3},
    "stale_padding": {"padding": True},
    "residual_overwrites_input": {"norm_first": True},
}
# On ordinary inputs these move a half-precision result by no more than rounding does.
SUBTLE = {"tanh_gelu", "sigmoid_gelu", "gelu_grad_from_tanh", "unbiased_variance"}


def faults_in(group):
    return [name for name, factory in FAULTY.items() if factory.__module__.endswith(group)]


def make_case(name, dtype, **options):
    return (dense_case if name.startswith("dense") else encoder_case)(dtype, **options)


def observe(backend, case):
    """The output, the gradients, and the caller's arrays as the calls left them."""
    first, second = copy.deepcopy(case), copy.deepcopy(case)
    y = getattr(backend, case.layer + "_forward")(first)
    dx, grads = getattr(backend, case.layer + "_backward")(second, second.dy)
    return {"y": y[case.compared], "dx": dx, **grads, "x": first.x, "dy": second.dy}


def gap(actual, expected):
    """The largest difference in any expected array, relative to that array's size."""
    gaps = [
        abs(np.float64(actual[name]) - value).max() / max(float(abs(value).max()), 1)
        for name, value in expected.items()
    ]
    return np.nan_to_num(gaps, nan=np.inf).max()


def torch_layer(case):
    torch = pytest.importorskip("torch")
    options = {name: value for name, value in vars(case.config).items() if name != "is_causal"}
    layer = torch.nn.TransformerEncoderLayer(
        case.x.shape[-1], batch_first=True, dtype=torch.float64, **options
    )
    # Without biases PyTorch keeps the norms' scales, which stay at 1 here.
    state = {name: torch.tensor(value) for name, value in case.params.items()}
    layer.load_state_dict(layer.state_dict() | state)
    return layer.train()


def torch_results(case):
    torch = pytest.importorskip("torch")
    case = copy.deepcopy(case)
    case.config.dropout = 0.0
    if case.config.is_causal:
        case.src_mask = ~np.tri(case.x.shape[1], dtype=bool)
    masks = [
        None if m is None else torch.tensor(np.where(m, -np.inf, 0) if m.dtype == bool else m)
        for m in (case.src_mask, case.src_key_padding_mask)
    ]
    layer, x = torch_layer(case), torch.tensor(case.x, requires_grad=True)
    y = layer(x, *masks)
    y.backward(torch.tensor(case.dy))
    grads = {name: layer.get_parameter(name).grad.numpy() for name in case.params}
    return {"y": y.detach().numpy()[case.compared], "dx": x.grad.numpy(), **grads}


def e3x_results(case):
    jax, e3x = pytest.importorskip("jax"), pytest.importorskip("e3x")
    layer = e3x.nn.Dense(**vars(case.config))

    def forward(x, params):
        nested = {}
        for name, value in params.items():
            irrep, leaf = name.split(".")
            nested.setdefault(irrep, {})[leaf] = value
        return layer.apply({"params": nested}, x)

    @jax.jit
    def both(x, params, dy):
        y, pullback = jax.vjp(forward, x, params)
        dx, grads = pullback(dy)
        return {"y": y, "dx": dx, **grads}

    with jax.enable_x64(True):
        return jax.device_get(both(case.x, case.params, case.dy))


@pytest.mark.parametrize(
    ("build", "peer", "options"),
    [(encoder_case, torch_results, options) for options in ENCODER_OPTIONS]
    + [(dense_case, e3x_results, options) for options in DENSE_OPTIONS],
)
def test_correct_backends_agree_with_peers(build, peer, options):
    case = build("float64", **options)
    expected = peer(case)
    for name, factory in CORRECT.items():
        assert gap(observe(factory(), case), expected) < 1e-12, name


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", CORRECT)
def test_correct_backends_round_to_the_dtype(name, dtype):
    for case in encoder_case(dtype, **ENCODER_OPTIONS[2]), dense_case(dtype):
        actual = observe(CORRECT[name](), case)
        for value in actual.values():
            assert value.dtype == case.x.dtype
            assert np.array_equal(value, round_to(value, dtype))
        case.dtype = "float64"
        assert gap(actual, observe(Plain(), case)) < 8 * EPS[dtype]


def test_bfloat16_rounding_matches_ml_dtypes():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    values = np.float32([*np.arange(-600, 600), 3.4e38, 1e-40, np.inf, np.nan])
    np.testing.assert_array_equal(round_to(values, "bfloat16"), np.float32(values.astype(bfloat16)))


@pytest.mark.parametrize("name", FAULTY)
def test_faults_show_in_every_dtype(name):
    training = name in faults_in("dropout") and name not in WITNESSES
    for dtype, eps in EPS.items():
        faulty, plain = FAULTY[name](), Plain()
        if training:
            case = encoder_case(dtype, dropout=0.6)
            found = gap({"y": faulty.encoder_train(case)}, {"y": plain.encoder_train(case)})
        else:
            earlier, case = (
                make_case(name, dtype, seed=seed, **WITNESSES.get(name, {})) for seed in (1, 0)
            )
            observe(faulty, earlier)
            found = gap(observe(faulty, case), observe(plain, case))
        assert found > (1e-5 if name in SUBTLE else max(1e-3, 8 * eps)), dtype


@pytest.mark.parametrize("name", faults_in("gradient"))
def test_gradient_faults_leave_the_output_right(name):
    case = make_case(name, "float64", **WITNESSES.get(name, {}))
    assert gap(observe(FAULTY[name](), case), {"y": observe(Plain(), case)["y"]}) < 1e-12


@pytest.mark.parametrize("name", faults_in("size") + faults_in("options"))
def test_conditional_faults_hide_on_a_small_plain_case(name):
    case = make_case(name, "float64", **({"planes": 1} if name.startswith("dense") else {}))
    assert gap(observe(FAULTY[name](), case), observe(Plain(), case)) < 1e-12


def dropout_case(copies):
    case = encoder_case("float64", shape=(1, 2, 4), dim_feedforward=4, dropout=0.4, norm_first=True)
    case.x = case.x.repeat(copies, axis=0)
    return case


@functools.cache
def torch_dropout_samples():
    torch = pytest.importorskip("torch")
    case = dropout_case(8000)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch_layer(case)(torch.tensor(case.x)).detach().numpy()


def moment_distance(a, b):
    """The largest z-score between two samples' first and second moments."""
    centre = b.mean(0)
    moments = []
    for sample in (a, b):
        flat = np.c_[np.ones(len(sample)), (sample - centre).reshape(len(sample), -1)]
        moments.append(flat[:, :, None] * flat[:, None, 1:])
    error = np.sqrt(sum(m.var(0) / len(m) for m in moments))
    return (abs(moments[0].mean(0) - moments[1].mean(0)) / error).max()


@pytest.mark.parametrize("name", CORRECT)
def test_correct_dropout_has_the_moments_of_pytorch(name):
    backend, case = CORRECT[name](), dropout_case(8000)
    sample = backend.encoder_train(case)
    assert moment_distance(sample, torch_dropout_samples()) < 4.5
    assert not np.array_equal(sample, backend.encoder_train(case))


@pytest.mark.parametrize("name", sorted(set(faults_in("dropout")) - WITNESSES.keys()))
def test_dropout_faults_change_the_distribution(name):
    """Under one seed a different draw order alone would differ, so compare statistics too."""
    backend, case = FAULTY[name](), dropout_case(20000)
    sample = backend.encoder_train(case)
    repeats = np.array_equal(sample, backend.encoder_train(case))
    assert repeats or moment_distance(sample, Plain(seed=2).encoder_train(case)) > 6
