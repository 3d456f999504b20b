"""ONNX Runtime's operators on their own, on the CPU: each is a graph of one node."""

import functools
from typing import Any, ClassVar

import numpy as np
import onnxruntime
from onnx import helper

from refnn.backends.masks import attention_mask
from refnn.conformance.cases.case import Case
from refnn.core.arrays import Array

OPSET = 23  # the first with an Attention operator
ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "relu": ("Relu", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
}


@functools.lru_cache(maxsize=256)
def _session(operator: str, dtypes: tuple[Any, ...], **attributes: Any) -> Any:
    def value(name: str, dtype: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    inputs = [value(str(n), dtype) for n, dtype in enumerate(dtypes)]
    node = helper.make_node(operator, [x.name for x in inputs], ["y"], **attributes)
    graph = helper.make_graph([node], operator, inputs, [value("y", dtypes[0])])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error is raised too
    options.intra_op_num_threads = 1  # every session would keep a pool of its own
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _run(operator: str, *arrays: Array, **attributes: Any) -> Array:
    session = _session(operator, tuple(x.dtype for x in arrays), **attributes)
    return session.run(None, {str(n): np.ascontiguousarray(x) for n, x in enumerate(arrays)})[0]


class Kernels:
    limits: ClassVar[dict[str, Any]] = {
        "dtype": ("float32", "float16"),
        "attention": {"key_lengths": False, "window": False, "align": "top_left", "dropout": 0.0},
    }

    def attention_forward(self, case: Case) -> Array:
        config, arrays = case.config, [case.q, case.k, case.v]
        if (mask := attention_mask(case.but(is_causal=False))) is not None:
            mask = np.broadcast_to(mask, (*mask.shape[:2], case.q.shape[2], case.k.shape[2]))
            arrays.append(~mask if mask.dtype == bool else mask.astype(case.q.dtype))
        return _run(
            "Attention",
            *arrays,
            scale=config.scale,
            is_causal=int(config.is_causal),
            softcap=config.softcap or 0.0,
        )

    def layer_norm_forward(self, case: Case) -> Array:
        params = {"weight": np.ones(case.x.shape[-1], case.x.dtype)} | case.params
        return _run("LayerNormalization", case.x, *params.values(), epsilon=float(case.config.eps))

    def softmax_forward(self, case: Case) -> Array:
        return _run("Softmax", case.x)

    def activation_forward(self, case: Case) -> Array:
        operator, attributes = ACTIVATIONS[case.config.activation]
        return _run(operator, case.x, **attributes)
