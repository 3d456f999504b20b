"""PyTorch's encoder layer, exported by `torch.onnx.export` and run by ONNX Runtime on the CPU."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import onnx
import onnxruntime
import onnxscript  # noqa: F401  (the exporter needs it, and would say so only at the first case)
import torch

from refnn.backends.masks import four_dimensional, merged
from refnn.backends.torch import to_activation
from refnn.conformance.cases.case import Case, additive
from refnn.conformance.targets import WIDEST
from refnn.core.arrays import Array, Arrays

OPSET = 23  # the first with an Attention operator


def to_model(config: Any, masked: bool, dtype: str = "float32", opset: int = OPSET) -> Any:
    """The layer as an `onnx.ModelProto`. `config` is a refnn layer, or a case's config.

    An export takes seconds, so the weights are inputs and every size is dynamic, the number of
    heads included. `to_inputs` gives what to feed it.
    """
    exported = _exported(config.activation, config.norm_first, masked, dtype, opset)
    model = onnx.load_from_string(exported)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "epsilon":  # an attribute cannot be an input
                attribute.f = config.layer_norm_eps
    return model


def to_inputs(
    config: Any,
    params: Arrays,
    x: Array,
    src_mask: Array | None = None,
    src_key_padding_mask: Array | None = None,
) -> Arrays:
    """The inputs of `to_model`'s graph, in the dtype of `x`.

    Absent biases are zeros and absent scales ones. The masks, `is_causal` included, become one
    additive "mask" of shape (batch, head, query, key), which is left out if there is none.
    """
    batch, length, width = x.shape
    inputs = {"x": x, "heads": np.zeros(config.nhead)} | params
    for norm in ("norm1", "norm2"):
        inputs.setdefault(f"{norm}.weight", np.ones(width))
    for name in [name for name in inputs if name.endswith("weight")]:
        inputs.setdefault(name.replace("weight", "bias"), np.zeros(len(inputs[name])))
    masks = four_dimensional(length, config.nhead, config.is_causal, src_mask, src_key_padding_mask)
    if masks:
        shape = (batch, config.nhead, length, length)
        inputs["mask"] = np.broadcast_to(additive(merged(masks), x.dtype), shape)
    return {name: np.ascontiguousarray(array, x.dtype) for name, array in inputs.items()}


class _AnySize(torch.nn.Module):
    """Calls PyTorch's layer with the sizes of its inputs, not those that it was built for."""

    def __init__(self, layer: Any, names: list[str]) -> None:
        super().__init__()
        self.hidden, self.names = [layer], names  # in a list, its own weights are not exported

    def forward(self, arrays: list[Any]) -> Any:
        (layer,), params = self.hidden, dict(zip(self.names, arrays, strict=True))
        x, heads, mask = params.pop("x"), params.pop("heads"), params.pop("mask", None)
        layer.self_attn.embed_dim, layer.self_attn.num_heads = x.shape[2], heads.shape[0]
        layer.norm1.normalized_shape = layer.norm2.normalized_shape = x.shape[2:]
        mask = None if mask is None else mask.flatten(0, 1)
        return torch.func.functional_call(layer, params, (x, mask))


@functools.cache
def _exported(activation: str, norm_first: bool, masked: bool, dtype: str, opset: int) -> bytes:
    # No two sizes are equal and none is 1, or the exporter would take that for a rule.
    batch, length, nhead, width, hidden = 4, 5, 2, 6, 7
    options = {"batch_first": True, "norm_first": norm_first, "device": "meta"}
    layer = torch.nn.TransformerEncoderLayer(
        width, nhead, hidden, 0.0, to_activation(activation), **options
    )
    shapes = {"x": (batch, length, width), "heads": (nhead,)}
    shapes |= {name: parameter.shape for name, parameter in layer.named_parameters()}
    if masked:
        shapes["mask"] = (batch, nhead, length, length)
    examples = [torch.zeros(shape, dtype=getattr(torch, dtype)) for shape in shapes.values()]
    dynamic = [[torch.export.Dim.DYNAMIC] * example.ndim for example in examples]
    with _quiet():
        # The layer stays in training mode, with dropout 0, where it never looks for its fast path.
        program = torch.onnx.export(
            _AnySize(layer, list(shapes)),
            (examples,),
            input_names=list(shapes),
            output_names=["y"],
            dynamic_shapes=(dynamic,),
            opset_version=opset,
            verbose=False,
        )
    return program.model_proto.SerializeToString()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@functools.lru_cache(maxsize=64)
def _session(config: Any, masked: bool, dtype: str, opset: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error is raised too
    options.intra_op_num_threads = 1  # every session would keep a pool of its own
    model = to_model(config, masked, dtype, opset).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


class OnnxRuntime:
    # On the CPU, it has no Attention in float64 and no MatMul in bfloat16.
    limits: ClassVar[dict[str, Any]] = WIDEST | {"dtype": ("float32", "float16")}

    def __init__(self, opset: int = OPSET) -> None:
        self.opset = opset

    def encoder_forward(self, case: Case) -> Array:
        inputs = to_inputs(case.config, case.params, case.x, **case.masks)
        # One session serves all the options that only change the inputs.
        shared = case.but(nhead=1, dim_feedforward=1, dropout=0.0, bias=True, is_causal=False)
        session = _session(shared.config, "mask" in inputs, case.dtype, self.opset)
        return session.run(None, inputs)[0]
