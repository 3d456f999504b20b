"""The record of `attention`: its axes, values, plan and reference."""

import functools
import inspect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from refnn.conformance.cases.axes import EDGES, LARGE, Choice, Number, Size
from refnn.conformance.cases.case import Case, blocks
from refnn.conformance.cases.plan import Group, Planner
from refnn.conformance.cases.recipe import Recipe
from refnn.conformance.judging.reference import Request
from refnn.conformance.targets.shared.values import FAMILIES, Values, blocking, by_name, hiding
from refnn.conformance.targets.target import Target
from refnn.core.arrays import Array, Arrays
from refnn.execution.tracing import row_sum
from refnn.kernels.attention import LEARNED
from refnn.kernels.steps import Step, Steps
from refnn.layers import options
from refnn.layers.attention import ALIGNMENTS, Attention, attention
from refnn.layers.layer import dropout_for

OPTIONS = ("mask", "key_lengths", "is_causal", "align", "window", "softcap", "scale")


@dataclass(frozen=True)
class AttentionConfig:
    """The options of `refnn.attention`, with `scale` and `align` always set."""

    scale: float
    align: str = "top_left"
    is_causal: bool = False
    window: tuple[int, int] | None = None
    softcap: float | None = None
    dropout: float = 0.0
    mask_gradient: bool = False


def _peak_at(values: Values, peak: float) -> None:
    """Scale queries and keys so that their largest product is about `peak`."""
    q, k = values.arrays["q"], values.arrays["k"]
    largest = np.abs(q[:, : k.shape[1], :64] @ k[:, :, :512].swapaxes(-1, -2)).max(initial=1e-2)
    values.scale(math.sqrt(peak / largest), "q", "k")


def sharp_logits(values: Values) -> None:
    """Up to and past where exp overflows."""
    _peak_at(values, values.pick(12, 40, 200) * values.recipe["head_dim"] ** 0.5)


def extreme_logits(values: Values) -> None:
    """So far apart that a large finite number does not block a key."""
    _peak_at(values, 5e3 if values.recipe.dtype == "float16" else 1e5)


def far_logits(values: Values) -> None:
    """All of a query's logits lie where exp overflows or underflows."""
    size = 32 if values.recipe.dtype == "float64" else 14 if values.recipe.dtype == "float32" else 4
    q, k = values.arrays["q"], values.arrays["k"]
    k[..., 0] = size + k[..., 0] / size
    q[..., 0] = (
        size * values.recipe["head_dim"] ** 0.5 * values.rng.choice([-1, -1, 1], q.shape[:-1])
    )


def flat(values: Values) -> None:
    """Nearly equal weights on values of one sign, whose sum stalls in a narrow accumulator."""
    values.scale(0.25, "q", "v")
    values.arrays["v"] += 1


@functools.lru_cache(maxsize=64)
def _layer(config: AttentionConfig) -> Attention:
    return Attention(config.scale, config.is_causal, config.align, config.window, config.softcap)


class AttentionTarget(Target):
    is_users = False
    config = AttentionConfig
    families = by_name(FAMILIES["plain"], sharp_logits, far_logits, flat, extreme_logits)
    optional: ClassVar = {"mask": ("batch", "nhead", "queries", "keys"), "key_lengths": ("batch",)}
    multiples: ClassVar = {"nhead": ("groups", "key_heads")}
    extras = ("lse",)
    small_operand = ("v",)
    restrictions = (
        *({"groups": 1}, {"value_dim": "head_dim"}, {"keys": "queries"}),
        {"head_dim": [16, 32, 64, 128], "value_dim": [16, 32, 64, 128]},
    )

    def plan(self, planner: Planner) -> list[Group]:
        deal, every, rng = planner.deal, planner.every, planner.rng
        allowed = planner.limits.allowed
        simplest = {
            n: self.axes[n].simplest if self.axes[n].simplest in allowed[n] else allowed[n][0]
            for n in OPTIONS
        }
        single = [simplest | {n: value} for n in OPTIONS for value in allowed[n]]
        single += [simplest | fixed for fixed in every("is_causal", "align", "window")]
        others = list(self.families)[1:]
        turns = itertools.cycle(["sharp_logits", "flat", "plain", "far_logits"])

        def long(fixed: dict[str, Any], low: int, high: int) -> list[Recipe]:
            queries, keys = rng.integers(low, high, 2).tolist()
            sizes = {
                "queries": queries,
                "keys": rng.choice([keys, keys, queries]).item(),
                "batch": 2,
                "key_heads": 1,
            }
            return deal([next(turns)], **fixed | sizes)

        combinations = every(*OPTIONS)
        heads = [(1, 1), (2, 3), (3, 2), (4, 2), (2, 4), (1, 8), (9, 1), (17, 1), (2, 17), (33, 2)]
        decoding = [{"queries": 1, "keys": n} for n in (33, 70, 129, 300, 520)]
        decoding += [{"queries": n, "keys": few} for n, few in ((70, 1), (130, 33), (300, 5))]
        same = [
            dict.fromkeys(("queries", "keys", "head_dim", "value_dim"), n)
            for n in (4, 16, 32, 64, 128)
        ]
        return [
            [deal(["plain"], **fixed) for fixed in combinations],
            [deal(["plain", *others], **fixed) for fixed in single],
            [
                deal(["plain"], **simplest | fixed)
                for fixed in every("mask", "mask_axes", "mask_gradient")
            ],
            [long(fixed, 66, 200) for fixed in single + combinations[:24]],
            [
                long(
                    simplest
                    | fixed
                    | {"mask": allowed["mask"][-1], "mask_gradient": allowed["mask_gradient"][-1]},
                    130,
                    160,
                )
                for fixed in every("mask_axes")
            ],
            planner.each_size(["plain"], "batch", "queries", "keys", "head_dim", "value_dim"),
            [deal(["plain"], key_heads=count, groups=group) for count, group in heads],
            [deal(["plain"], **fixed) for fixed in decoding * 2],
            # The diagonal ends on the first key of a tile.
            [
                planner.alone(["plain"], **simplest | {"is_causal": True, "queries": n, "keys": n})
                for n in (17, 33, 65, 129)
            ],
            [
                deal(["plain"], **simplest | fixed | {"is_causal": n % 2 == 0})
                for n, fixed in enumerate(same * 2)
            ],
            [
                planner.alone(["plain", "flat"], **simplest | {"keys": n, "queries": 3})
                for n in LARGE
            ],
            [
                planner.alone(["plain"], **fixed | {"queries": 530, "keys": 530})
                for fixed in single
                if fixed["is_causal"] or fixed["window"]
            ][:4],
        ]

    def wide(self, planner: Planner) -> Group:
        sizes = {
            "batch": 2,
            "key_heads": 2,
            "groups": 1,
            "queries": 96,
            "keys": 96,
            "head_dim": 32,
            "value_dim": 32,
        }
        plain = {
            "mask": "none",
            "key_lengths": False,
            "window": False,
            "softcap": False,
            "scale": False,
        }
        return [
            planner.deal(["plain"], **sizes | plain | fixed) for fixed in planner.every("is_causal")
        ]

    def allowed(self, values: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
        if "float" not in values["mask"]:
            values = values | {"mask_gradient": [False]}
        return (
            dict.fromkeys(
                ("queries", "keys") if "length" in values else (), values.get("length", ())
            )
            | values
        )

    def sized(self, key: str, size: int) -> dict[str, Any]:
        return {"queries": size, "keys": size} if key == "length" else super().sized(key, size)

    def beside(self, large: Mapping[str, Any]) -> dict[str, Any]:
        return (
            {"batch": 1, "key_heads": 1, "groups": 1}
            if len(large.keys() & self.sizes) > 1
            or max(v for n, v in large.items() if n in self.sizes) > 300
            else {}
        )

    def size(self, recipe: Recipe) -> int:
        queries, keys = recipe["queries"], recipe["keys"]
        per_head = queries * keys + (queries + keys) * (recipe["head_dim"] + recipe["value_dim"])
        return max(recipe["batch"], 1) * recipe["nhead"] * per_head

    def case(self, recipe: Recipe, rng: np.random.Generator) -> Case:
        arrays = {
            n: rng.standard_normal(self.shape(labels, recipe)) for n, labels in self.inputs.items()
        }
        arrays = self.filled(recipe, rng, arrays)
        queries, keys, scale = recipe["queries"], recipe["keys"], recipe["head_dim"] ** -0.5
        window = None
        if recipe["window"]:
            left, right = rng.integers(0, max(min(queries, keys) * 2 // 3, 2), 2).tolist()
            # Far enough to the left that the last query has a key.
            window = max(left, queries - keys if recipe["align"] == "top_left" else 0), right
        config = AttentionConfig(
            scale * float(rng.choice([0.35, 0.5, 1.5, 2])) if recipe["scale"] else scale,
            recipe["align"],
            recipe["is_causal"],
            window,
            float(rng.choice([1, 2.5, 30] if recipe.family != "plain" else [1, 2.5]))
            if recipe["softcap"]
            else None,
            recipe["dropout"],
            recipe["mask_gradient"] and recipe["mask"] == "float",
        )
        case = Case(recipe.dtype, config, seed=recipe.seed, **arrays)
        if recipe["key_lengths"]:
            least = 1  # most cases leave each query a key
            if (window or config.is_causal) and recipe.seed % 5:
                least = (
                    queries
                    if config.align == "bottom_right"
                    else queries - (window or (queries,))[0]
                )
            least = min(max(least, 1), keys)
            lengths = rng.integers(least, keys + 1, recipe["batch"])
            lengths[:1] = rng.integers(least, max(keys, least + 1))
            case = case.but(key_lengths=lengths)
        return case if recipe["mask"] == "none" else case.but(mask=self._mask(case, recipe, rng))

    def _mask(self, case: Case, recipe: Recipe, rng: np.random.Generator) -> Array:
        """It takes no query's last key."""
        possible = ~self.blocked(case)
        shape = tuple(
            n if axis in recipe["mask_axes"] else 1
            for axis, n in zip("BHTS", possible.shape, strict=True)
        )
        hidden = hiding(shape, rng)
        rows = np.nonzero(possible.any(-1) & ~(possible & ~hidden).any(-1))
        keys = (rng.random((len(rows[0]), shape[3])) + possible[rows]).argmax(-1)
        hidden[(*(row * (size > 1) for row, size in zip(rows, shape, strict=False)), keys)] = False
        return blocking(hidden, recipe["mask"] == "bool", case.format, rng)

    def axes_of(self, case: Case) -> dict[str, Any]:
        axes, config, mask = dict(self._sizes_in(case)), case.config, case.mask
        kind = "none" if mask is None else "bool" if mask.dtype == bool else "float"
        axes |= {"groups": axes["nhead"] // axes["key_heads"], "mask": kind}
        axes |= {"length": axes["keys"]} if axes["keys"] == axes["queries"] else {}
        axes |= {"mask_gradient": config.mask_gradient} if kind == "float" else {}
        axes |= {"align": config.align, "is_causal": config.is_causal, "dropout": config.dropout}
        axes |= {"window": config.window is not None, "softcap": config.softcap is not None}
        axes["scale"] = not math.isclose(config.scale, axes["head_dim"] ** -0.5)
        return axes | {"key_lengths": case.key_lengths is not None}

    def checked(self, case: Case) -> Case:
        config = case.config
        layer = Attention(
            config.scale, config.is_causal, config.align, config.window, config.softcap
        )
        options.probability("dropout", config.dropout)
        is_float = case.mask is not None and case.mask.dtype != bool
        if (
            layer.scale is None
            or layer.align is None
            or options.flag("mask_gradient", config.mask_gradient) > is_float
        ):
            raise ValueError(
                "config needs scale and align, and has mask_gradient only with a float mask"
            )
        if case.params or (case.mask is not None and case.mask.ndim != 4):
            raise ValueError("attention has no parameters, and its mask has 4 axes")
        layer.prepared(case.q, case.k, case.v, case.mask, case.key_lengths)
        return case.but(window=layer.window)

    def case_of(
        self, reference: Any, dtype: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Case | None:
        if reference is not attention:
            return None
        (call := inspect.signature(attention).bind(*args, **keywords)).apply_defaults()
        given = dict(call.arguments)
        arrays = {
            n: None if (x := given.pop(n)) is None else np.asarray(x)
            for n in (*self.inputs, *self.optional)
        }
        layer, _ = Attention(**given).prepared(**arrays)  # refuses what the function would
        if (mask := arrays["mask"]) is not None:
            arrays["mask"] = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        scale = arrays["q"].shape[3] ** -0.5 if layer.scale is None else layer.scale  # type: ignore[union-attr]
        config = AttentionConfig(
            scale, layer.align or "top_left", layer.is_causal, layer.window, layer.softcap
        )
        return Case(dtype, config, **arrays)

    def additive_masks(self, case: Case) -> Arrays:
        shape = (*case.q.shape[:3], case.k.shape[2])
        return _layer(case.config).masks(shape, case.mask, case.key_lengths, np.dtype(np.float32))

    def blocked(self, case: Case) -> Array:
        """(batch, head, query, key), True where the query does not see the key."""
        masks = [np.zeros((), bool), *map(blocks, self.additive_masks(case).values())]
        hidden = functools.reduce(np.logical_or, masks)
        return np.broadcast_to(hidden, (*case.q.shape[:3], case.k.shape[2]))

    def core_rows(self, case: Case) -> Array:
        masks, seeing = self.additive_masks(case).values(), np.ones(case.q.shape[:3], bool)
        for start in range(0, case.q.shape[2] if masks else 0, 256):  # in linear memory
            rows = np.s_[:, :, start : start + 256]
            hidden = functools.reduce(
                np.logical_or, (blocks(m[rows] if m.shape[2] > 1 else m) for m in masks)
            )
            seeing[rows] = ~hidden.all(-1)
        return seeing

    def has_keyless_rows(self, case: Case) -> bool:
        return not self.core_rows(case).all()

    def differentiated(self, case: Case) -> list[str]:
        return [*self.inputs, "mask"] if case.config.mask_gradient else list(self.inputs)

    def steps(self, case: Case) -> Steps:
        return _layer(case.config).steps

    def results(self, request: Request) -> Arrays:
        case, steps, found = request.case, dict(request.steps), {}
        layer, inputs = _layer(case.config).prepared(
            case.q, case.k, case.v, case.mask, case.key_lengths
        )
        steps = {name: step for name, step in steps.items() if name in layer.steps}
        if case.config.mask_gradient and case.mask is not None:
            inputs[LEARNED + "src_mask"] = inputs.pop("src_mask")
        if "lse" in request.extras:
            softmax = steps.get("softmax", layer.steps["softmax"])

            def recording(scores: Array) -> tuple[Array, Any]:
                peak = np.asarray(scores).max(
                    -1, keepdims=True, initial=-1e300 if scores.itemsize == 8 else -1e38
                )
                total = row_sum(np.exp(scores - peak))
                found["lse"] = np.where(total == 0, 0, peak + np.log(total + (total == 0)))[..., 0]
                return softmax.forward(scores)

            steps["softmax"] = Step(recording, softmax.backward)
        layer = layer.with_steps(steps, local=request.local and "lse" not in request.extras)
        drop = dropout_for(case.config.dropout, request.training, request.rng)
        y, saved = layer._run(inputs, drop, keep=request.gradients)
        if not request.gradients:
            return {"y": y, **found}
        names = {"dq": "x", "dk": "k", "dv": "v"} | (
            {"dmask": LEARNED + "src_mask"} if LEARNED + "src_mask" in inputs else {}
        )
        grads = layer._pull(saved, case.dy, list(names.values()))
        return {name: grads[own] for name, own in names.items()}


TARGET = AttentionTarget(
    "attention",
    inputs={
        "q": "batch nhead queries head_dim",
        "k": "batch key_heads keys head_dim",
        "v": "batch key_heads keys value_dim",
    },
    output="batch nhead queries value_dim",
    axes=[
        Size("batch", (2, 3, 2, 1), (8, 9, 17, 67), least=0),
        Size("key_heads", (1, 2, 3, 2), ()),
        Size("groups", (1, 2, 1, 3, 1), ()),
        Size("queries", (2, 3, 4, 5, 7, 5), least=0),
        Size("keys", (3, 4, 5, 7, 9, 5, 6)),
        Size("head_dim", (2, 3, 4, 5, 8), (1, *EDGES, 24, 80, 96, 256, LARGE[0])),
        Size("value_dim", (2, 3, 4, 5), (1, *EDGES, 24, 80, 96, 256, LARGE[0])),
        Choice("mask", ("none", "bool", "float")),
        Choice("mask_axes", ("BHTS", "TS", "BS", "BTS", "HTS", "BHS", "HS", "S")),
        *map(Choice, ("mask_gradient", "key_lengths", "is_causal", "window", "softcap", "scale")),
        Choice("align", ALIGNMENTS),
        Number("dropout", (0.0,), most=1),
    ],
)
TARGET.limit_keys |= {"nhead": Size("nhead"), "length": Size("length", least=0)}
