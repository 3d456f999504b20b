"""Build the case that a recipe describes. Every query keeps a key, and dy is zero at padding."""

import numpy as np

from refnn.conformance import encoder_values
from refnn.conformance.case import Case, DenseConfig, EncoderConfig
from refnn.conformance.formats import Format, format_of
from refnn.conformance.recipe import Recipe
from refnn.core.arrays import Array
from refnn.irreps import blocks

FAMILIES = {
    "encoder": tuple(encoder_values.FAMILIES),
    "dense": ("plain", "offset", "tiny", "large", "sparse"),
}
_ENCODER_FAMILIES = encoder_values.FAMILIES | encoder_values.SPECIAL_FAMILIES


def build(recipe: Recipe) -> Case:
    known = _ENCODER_FAMILIES if recipe.layer == "encoder" else FAMILIES["dense"]
    if recipe.family not in known:
        raise ValueError(f"family is {recipe.family!r}; expected one of {', '.join(known)}")
    format, rng = format_of(recipe.dtype), np.random.default_rng(recipe.seed)
    case = (_encoder if recipe.layer == "encoder" else _dense)(recipe, format, rng)
    dy = rng.standard_normal(case.output_shape) * case.core_rows()[..., None]
    return case.but(dy=dy).mapped(lambda a: a if a.dtype == bool else format.rounded(a))


def _dense(recipe: Recipe, format: Format, rng: np.random.Generator) -> Case:
    parities, degree, width = recipe["parities"], recipe["max_degree"], recipe["in_features"]
    x = rng.standard_normal((*recipe.leading_shape, parities, (degree + 1) ** 2, width))
    params = {
        f"{block.name}.kernel": rng.standard_normal((width, recipe["features"])) / np.sqrt(width)
        for block in blocks(parities, degree)
    }
    scale = {"tiny": 2.0**-9, "large": 2.0**9}.get(recipe.family, 1)
    if recipe["use_bias"]:
        signs = rng.choice([-1, 1], recipe["features"])
        params["0+.bias"] = scale * signs * rng.uniform(0.5, 1.5, recipe["features"])
    if recipe.family == "offset":
        x += 16
    if recipe.family == "sparse":  # few terms to a sum, so that losing one shows in half types
        x *= rng.random(x.shape) < min(2 / width, 0.5)
        x[..., -1] = rng.standard_normal(x.shape[:-1])
    config = DenseConfig(recipe["features"], recipe["use_bias"])
    return Case(format.name, config, scale * x, params, seed=recipe.seed)


def _encoder(recipe: Recipe, format: Format, rng: np.random.Generator) -> Case:
    draft = encoder_values.Draft(recipe, format, rng, encoder_values.unit_values(recipe, rng))
    _ENCODER_FAMILIES[recipe.family](draft)
    x = draft.values.pop("x")
    params = {
        name: value
        for name, value in draft.values.items()
        if recipe["bias"] or ("bias" not in name and (recipe["norm_scale"] or "norm" not in name))
    }
    names = [name for name in EncoderConfig.__dataclass_fields__ if name != "is_causal"]
    config = EncoderConfig(is_causal=recipe["mask"] == "causal", **{n: recipe[n] for n in names})
    padded = _padded(recipe, rng)
    masks = {}
    if recipe["padding"] != "none":
        masks["src_key_padding_mask"] = _mask(padded, recipe["padding"], format, rng)
    if recipe["mask"] not in ("none", "causal"):
        masks["src_mask"] = _mask(_hidden(recipe, padded, rng), recipe["mask"], format, rng)
    return Case(format.name, config, x, params, seed=recipe.seed, **masks)


def _padded(recipe: Recipe, rng: np.random.Generator) -> Array:
    batch, length = recipe["batch"], recipe["length"]
    if recipe["padding"] == "none" or length < 2:
        return np.zeros((batch, length), bool)
    # The first sequence is always padded, and the second only a little, if at all.
    kept = rng.integers(1, length + 1, batch)
    kept[:1] = rng.integers((length + 1) // 2, length)
    kept[1:2] = length - rng.integers(2)
    padded = np.arange(length) >= kept[:, None]
    if recipe["padding_layout"] == "left":
        padded = padded[:, ::-1].copy()
    elif recipe["padding_layout"] == "holes":
        padded = rng.permuted(padded, axis=1)
        if length >= 32:  # a whole tile of keys, in the middle or at the start
            padded[2:3] = np.arange(length) // (length // 2) == rng.integers(2)
    if recipe["mask"] == "causal":  # the first query has no other key
        padded[:, 0] = False
    return padded


def _hidden(recipe: Recipe, padded: Array, rng: np.random.Generator) -> Array:
    """An asymmetric pattern that leaves each query of each sequence a key."""
    batch, length, nhead = recipe["batch"], recipe["length"], recipe["nhead"]
    shared = recipe["mask"].endswith("2d")
    shape = (1, 1, length, length) if shared else (batch, nhead, length, length)
    hidden = rng.random(shape) < rng.choice([0.3, 0.6])
    # Some queries see only late keys, or only early ones, which empties whole tiles.
    cut = rng.integers(0, max(length, 1), (*shape[:3], 1))
    side = rng.integers(8, size=cut.shape)
    hidden |= ((side == 0) & (np.arange(length) < cut)) | ((side == 1) & (np.arange(length) > cut))
    for sequence in range(batch):
        own = hidden[0 if shared else sequence]
        heads, queries = (own | padded[sequence]).all(-1).nonzero()
        if len(queries):
            keys = rng.choice(np.flatnonzero(~padded[sequence]), len(queries))
            own[heads, queries, keys] = False
    return hidden[0, 0] if shared else hidden.reshape(batch * nhead, length, length)


def _mask(hidden: Array, kind: str, format: Format, rng: np.random.Generator) -> Array:
    if kind.startswith("bool"):
        return hidden
    bias = 1.5 * rng.standard_normal(hidden.shape)
    bias[rng.random(hidden.shape) >= rng.choice([0, 0.4, 0.4, 1])] = 0  # in a plain mask, all
    blocked = rng.choice([-np.inf, -np.inf, -format.largest])
    # Some masks are a bias alone, as relative positions give.
    return (
        bias
        if kind != "float" and bias.any() and rng.random() < 0.25
        else np.where(hidden, blocked, bias)
    )
