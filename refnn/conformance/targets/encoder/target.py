"""The record of `encoder`: its axes, masks, plan and reference."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from refnn.conformance.cases.axes import EDGES, LARGE, Choice, Number, Size
from refnn.conformance.cases.case import Case, blocks, causal_mask
from refnn.conformance.cases.plan import Group, Planner
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.reference import Request
from refnn.conformance.targets.encoder.blocks import faulty_block
from refnn.conformance.targets.encoder.values import FAMILIES, SPECIAL_FAMILIES, unit_values
from refnn.conformance.targets.layer_norm import EPSILONS
from refnn.conformance.targets.shared.layer import LayerTarget
from refnn.conformance.targets.shared.values import blocking, hiding
from refnn.core.arrays import Array, Arrays
from refnn.layers.encoder import TransformerEncoderLayer

MASK_KINDS = ("none", "causal", "bool_2d", "float_2d", "bool_3d", "float_3d")
# The name of each site of dropout in the limits, and its step.
DROPOUT_SITES = {
    "attention_weights": "attention_dropout",
    "after_attention": "dropout1",
    "after_activation": "activation_dropout",
    "after_feed_forward": "dropout2",
}


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """The options of `refnn.TransformerEncoderLayer`."""

    nhead: int
    dim_feedforward: int
    dropout: float = 0.0
    activation: Any = "relu"
    layer_norm_eps: float = 1e-5
    norm_first: bool = False
    bias: bool = True
    is_causal: bool = False
    norm_scale: bool = False


def is_padded(recipe: Recipe) -> bool:
    return recipe["padding"] != "none" and recipe["length"] > 1


class EncoderTarget(LayerTarget):
    layer, config = TransformerEncoderLayer, EncoderConfig
    families, special_families, telling = FAMILIES, SPECIAL_FAMILIES, ("plain", "attention")
    optional: ClassVar = {
        "src_mask": ("head", "query", "key"),
        "src_key_padding_mask": ("batch", "key"),
    }
    multiples: ClassVar = {"d_model": ("nhead", "head_dim")}

    def plan(self, planner: Planner) -> list[Group]:
        deal, every, alone, rng = planner.deal, planner.every, planner.alone, planner.rng
        isolated = itertools.cycle(
            ["attention", "steady_gates", "attention", "feed_forward", "attention"]
        )
        options = [
            deal(["plain", next(isolated)], **fixed)
            for fixed in every("mask", "padding", "norm_first", "bias", "activation")
        ]
        designed = (*list(FAMILIES)[2:], "tiny_variance", "extreme_logits")
        families = [
            deal(designed, **fixed, **narrow)
            for fixed in every("norm_first", "bias", "activation")
            for narrow in (
                {},
                {"nhead": 2, "head_dim": 2},
            )  # N − 1 and N differ most when N is small
        ]
        long = [
            deal(["attention"], length=int(rng.integers(130, 160)), batch=2, nhead=2, **fixed)
            for fixed in every("mask", "padding")
        ]
        long += [
            deal(["attention"], length=n, batch=1, nhead=2, padding="none") for n in (257, 515)
        ]
        long.append(
            deal(
                ["attention"],
                length=300,
                batch=1,
                nhead=1,
                head_dim=4,
                mask="causal",
                padding="none",
            )
        )
        lengths = [deal(["attention"], length=n, nhead=2) for n in (1, 2, 8, *EDGES, *EDGES[2::3])]
        lengths += [deal(["steady_gates", "sharp_logits"], length=n, nhead=2) for n in EDGES[2::3]]
        widths = [deal(["attention"], nhead=1 + n % 2, head_dim=n) for n in (*EDGES, 1, 8, 24, 80)]
        for width in (*EDGES, 200, 260):
            nhead = max(n for n in range(1, 9) if width % n == 0)
            widths.append(deal(["steady_gates", "norms"], nhead=nhead, head_dim=width // nhead))
        widths += [
            deal(["feed_forward", "steady_gates"], dim_feedforward=n) for n in (1, *EDGES, 260)
        ]
        counts = [deal(["attention"], nhead=n, head_dim=2) for n in (5, 6, 7, 8, 9, 12, 16, 17)]
        counts += [deal(["attention"], nhead=1, mask=mask["mask"]) for mask in every("mask")]
        counts += [deal(["attention", "steady_gates"], batch=n) for n in (1, 4, 8, 9, 17, 33, 65)]
        names = ("batch", "length", "nhead", "head_dim", "dim_feedforward")
        together = [
            deal(["plain", "attention"], **dict(zip(names, sizes, strict=True)))
            for sizes in [
                *[
                    (2, 2, 2, 2, 2),
                    (3, 3, 3, 3, 3),
                    (4, 4, 2, 2, 4),
                    (2, 6, 2, 3, 6),
                    (4, 4, 4, 4, 16),
                ],
                *[(2, 16, 2, 8, 16), (2, 32, 2, 16, 64), (1, 64, 1, 64, 64), (3, 70, 2, 36, 80)],
                (33, 33, 2, 4, 16),
            ]
        ]
        real = [
            alone(["attention"], length=LARGE[1], mask="none"),
            alone(["steady_gates"], batch=1667, length=3, bias=True),  # 5,001 rows
            alone(["feed_forward", "steady_gates"], dim_feedforward=LARGE[1]),
            alone(["steady_gates"], nhead=1, head_dim=LARGE[0]),
        ]
        return [options, families, lengths, widths, counts, together, long, real]

    def wide(self, planner: Planner) -> Group:
        sizes = {"batch": 4, "length": 64, "nhead": 4, "head_dim": 12, "dim_feedforward": 48}
        fixed = {"mask": "none", "padding": "none", "bias": True, "activation": "gelu"}
        return [
            planner.deal(["attention"], **sizes, **fixed, norm_first=False),
            planner.deal(["activation_tails", "feed_forward"], **sizes, **fixed, norm_first=True),
        ]

    def allowed(self, values: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        causal = ["causal"] if True in values["is_causal"] and "none" in values["src_mask"] else []
        explicit = list(values["src_mask"]) if False in values["is_causal"] else []
        if not causal + explicit:
            raise ValueError('limits has is_causal True only, which needs "none" in src_mask')
        kinds = [kind for kind in MASK_KINDS if kind in causal + explicit]
        return values | {"mask": kinds, "padding": values["src_key_padding_mask"]}

    def well_posed(self, recipe: Recipe) -> Recipe:
        """Very narrow rows are often constant, and a backend may set padded ones to zero."""
        if recipe["d_model"] < 3 or recipe["padding"] != "none":
            least = 1e-5 if recipe["d_model"] < 3 else 1e-6
            return recipe.but(layer_norm_eps=max(recipe["layer_norm_eps"], least))
        return recipe

    def beside(self, large: Mapping[str, Any]) -> dict[str, Any]:
        return (
            {"batch": 1, "nhead": 1, "head_dim": 4, "mask": "none"}
            if large.get("length", 0) > 300
            else {}
        )

    def size(self, recipe: Recipe) -> int:
        tokens, width = max(recipe["batch"], 1) * recipe["length"], recipe["d_model"]
        return (tokens + width) * (4 * width + recipe["dim_feedforward"]) + tokens * recipe[
            "length"
        ] * recipe["nhead"]

    def case(self, recipe: Recipe, rng: np.random.Generator) -> Case:
        arrays = self.filled(recipe, rng, unit_values(recipe, rng))
        x = arrays.pop("x")
        params = {
            name: value
            for name, value in arrays.items()
            if recipe["bias"]
            or ("bias" not in name and (recipe["norm_scale"] or "norm" not in name))
        }
        names = [name for name in EncoderConfig.__dataclass_fields__ if name != "is_causal"]
        config = EncoderConfig(
            is_causal=recipe["mask"] == "causal", **{n: recipe[n] for n in names}
        )
        case, padded = Case(recipe.dtype, config, x, params, seed=recipe.seed), _padded(recipe, rng)
        if recipe["padding"] != "none":
            case = case.but(
                src_key_padding_mask=blocking(padded, recipe["padding"] == "bool", case.format, rng)
            )
        if recipe["mask"] not in ("none", "causal"):
            mask = blocking(
                _hidden(recipe, padded, rng), "bool" in recipe["mask"], case.format, rng
            )
            if mask.dtype != bool and (mask > -6e4).any() and rng.random() < 0.2:
                mask[mask < -6e4] = 0  # a bias alone, as relative positions give
            case = case.but(src_mask=mask)
        return case

    def axes_of(self, case: Case) -> dict[str, Any]:
        axes = super().axes_of(case)
        axes |= {
            "head_dim": axes["d_model"] // axes["nhead"],
            "src_mask": "none",
            "src_key_padding_mask": "none",
        }
        for name, mask in case.masks.items():
            kind = "bool" if mask.dtype == bool else "float"
            axes[name] = f"{kind}_{mask.ndim}d" if name == "src_mask" else kind
        if (
            case.src_key_padding_mask is not None
            and (steps := np.diff(self.padded(case).astype(int))).any()
        ):
            axes["padding_layout"] = (
                "right" if steps.min() >= 0 else "left" if steps.max() <= 0 else "holes"
            )
        return axes

    def recipe_of(self, case: Case) -> Recipe:
        recipe = super().recipe_of(case)
        mask = "causal" if case.config.is_causal else recipe["src_mask"]
        return recipe.but(mask=mask, padding=recipe["src_key_padding_mask"])

    def checked(self, case: Case) -> Case:
        case = super().checked(case)
        if case.masks:
            layer = self.layer(**vars(case.config))._holding(case.params)
            layer._masked_inputs(case.x, case.src_mask, case.src_key_padding_mask)
        return case

    def output_shape(self, case: Case) -> tuple[int, ...]:
        return case.x.shape

    def padded(self, case: Case) -> Array:
        """(batch, sequence), True at padded positions."""
        mask = case.src_key_padding_mask
        return np.zeros(case.x.shape[:2], bool) if mask is None else blocks(mask)

    def per_head(self, case: Case, src_mask: Array) -> Array:
        """A 2-D or 3-D mask as (batch, head, query, key)."""
        batch, length, _ = case.x.shape
        shape = (batch, case.config.nhead, length, length)
        return src_mask.reshape(shape) if src_mask.ndim == 3 else np.broadcast_to(src_mask, shape)

    def blocked(self, case: Case) -> Array:
        """(batch, head, query, key), True where any mask hides the key from the query."""
        batch, length, _ = case.x.shape
        hidden = self.padded(case)[:, None, None]
        if case.config.is_causal:
            hidden = hidden | causal_mask(length)
        if case.src_mask is not None:
            hidden = hidden | blocks(self.per_head(case, case.src_mask))
        return np.broadcast_to(hidden, (batch, case.config.nhead, length, length))

    def keyless(self, case: Case) -> Array:
        """(batch, query), True where some head leaves the query no key."""
        if case.src_mask is not None:
            return np.any(self.blocked(case).all(-1), axis=1)
        padded = self.padded(case)
        return (
            np.logical_and.accumulate(padded, 1)
            if case.config.is_causal
            else padded & padded.all(1, keepdims=True)
        )

    def core_rows(self, case: Case) -> Array:
        return ~self.padded(case) & ~self.keyless(case)

    def has_keyless_rows(self, case: Case) -> bool:
        return bool(self.keyless(case).any())

    def pooled(self, name: str, x: Array) -> Array:
        """The gradient of the queries, the keys or the values can be far smaller than another's."""
        if "in_proj" not in name:
            return super().pooled(name, x)
        return np.repeat(x.reshape(3, -1).max(1), len(x) // 3).reshape(-1, *[1] * (x.ndim - 1))

    def intermediates(self, case: Case) -> Sequence[str]:
        attend = ["in_proj", "scores", "mask", "softmax", "attention", "out_proj", "residual1"]
        feed = ["linear1", "activation", "linear2", "residual2"]
        return (
            ["norm1", *attend, "norm2", *feed]
            if case.config.norm_first
            else [*attend, "norm1", *feed, "norm2"]
        )

    def counted(self, case: Case, step: str) -> Array:
        """Which elements of an intermediate count. A blocked score may hold anything."""
        if step not in ("scores", "mask", "softmax", "attention"):
            return self.core_rows(case)[..., None]
        rows = self.core_rows(case)[:, None, :, None]
        return rows & ~self.blocked(case) if step in ("scores", "mask") else rows

    def results(self, request: Request) -> Arrays:
        if not request.extras:
            return super().results(request)
        case = request.case
        found = self.built(request).intermediates(case.x, **case.masks)
        return {
            f"steps.{name}": np.where(self.counted(case, name), y, 0) for name, y in found.items()
        }

    def hints(self, subject: Any, failures: Sequence[Any]) -> list[str]:
        return faulty_block(subject, failures) if subject else []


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
    """A pattern that leaves each query of each sequence a key."""
    batch, length, nhead = recipe["batch"], recipe["length"], recipe["nhead"]
    shared = recipe["mask"].endswith("2d")
    hidden = hiding((1, 1, length, length) if shared else (batch, nhead, length, length), rng)
    for sequence in range(batch):
        own = hidden[0 if shared else sequence]
        heads, queries = (own | padded[sequence]).all(-1).nonzero()
        if len(queries):
            own[heads, queries, rng.choice(np.flatnonzero(~padded[sequence]), len(queries))] = False
    return hidden[0, 0] if shared else hidden.reshape(batch * nhead, length, length)


TARGET = EncoderTarget(
    "encoder",
    inputs={"x": "batch length d_model"},
    axes=[
        Size("batch", (2, 3), (8, 65), least=0),
        Size("length", (3, 4, 5, 7), least=0),
        Size("nhead", (2, 3, 2, 4), (17,)),
        Size("head_dim", (2, 3, 4, 5)),
        Size("dim_feedforward", (5, 8, 12)),
        Choice("mask", MASK_KINDS),
        Choice("padding", ("none", "bool"), opt_in=["float"]),
        Choice("padding_layout", ("right", "holes", "left")),
        Choice("activation", ("relu", "gelu"), opt_in=["gelu_tanh", "silu"]),
        Choice("norm_first"),
        Choice("bias", (True, False)),
        Choice("norm_scale", (False,), opt_in=[True]),
        Number("layer_norm_eps", EPSILONS),
        Number("dropout", (0.0,), most=1),
    ],
)
TARGET.limit_keys = {n: axis for n, axis in TARGET.axes.items() if n not in ("mask", "padding")} | {
    axis.name: axis
    for axis in (
        Size("d_model"),
        Choice("is_causal"),
        Choice("src_mask", [kind for kind in MASK_KINDS if kind != "causal"]),
        Choice("src_key_padding_mask", ("none", "bool"), opt_in=["float"]),
        Choice("dropout_sites", list(DROPOUT_SITES)),
    )
}
