"""A decoding pass of a Llama-like model in int8, as one graph for ONNX Runtime.

For a single reply, a pass in torch spends most of its time in Python. The graph holds the weights
of the model's `Int8Linear` layers and rounds as they do. It is written anew from the loaded
model, which takes a second where tracing takes many, so none is kept on disk.
"""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from mmicl.models import int8

_LAYERS = {
    f"{name}DecoderLayer"
    for name in ("Llama", "Qwen2", "Qwen2VL", "Qwen2_5_VL", "Qwen3", "Qwen3VLText")
}
_FIXED_ROPES = {"default", "linear", "llama3", "yarn"}
"""The others change their frequencies with the prompt's length."""
_EXTRA_OPS = {"GroupQueryAttention", "MatMulIntegerToFloat", "QuickGelu"}
_EXTRA_DOMAIN, _WEIGHTS = "com.microsoft", "weights.bin"


def serves(model: Any) -> bool:
    """Whether the graph computes what this stock model does."""
    decoder, config = model.get_decoder(), model.config.get_text_config()
    return (
        isinstance(model.get_output_embeddings(), int8.Int8Linear)
        and {type(layer).__name__ for layer in getattr(decoder, "layers", [None])} <= _LAYERS
        and not any(type(module) is torch.nn.Linear for module in decoder.modules())
        and config.hidden_act == "silu"
        and not getattr(config, "sliding_window", None)
        and decoder.rotary_emb.rope_type in _FIXED_ROPES
        and decoder.layers[0].self_attn.head_dim % 16 == 0
    )


def cache_names(layer: int) -> tuple[str, str]:
    return f"keys{layer}", f"values{layer}"


class _Nodes:
    """A graph while it is written. Each method returns the name of its result."""

    def __init__(self, weights: IO[bytes]) -> None:
        import onnx

        self._onnx, self._weights = onnx, weights
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, values: Any, dtype: type | None = None) -> str:
        array = np.asarray(values.detach() if isinstance(values, Tensor) else values, dtype)
        name = f"constant{len(self.constants)}"
        if array.dtype == np.int8:  # A graph itself may hold only 2 GB.
            tensor = self._onnx.TensorProto(name=name, dims=array.shape)
            tensor.data_type, tensor.data_location = tensor.INT8, tensor.EXTERNAL
            tensor.external_data.add(key="location", value=_WEIGHTS)
            tensor.external_data.add(key="offset", value=str(self._weights.tell()))
            self._weights.write(np.ascontiguousarray(array).data)
        else:
            tensor = self._onnx.numpy_helper.from_array(array, name)
        self.constants.append(tensor)
        return name

    def add(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **settings: Any) -> str:
        outputs = outputs or [f"result{len(self.nodes)}"]
        domain = _EXTRA_DOMAIN if kind in _EXTRA_OPS else None
        node = self._onnx.helper.make_node(kind, inputs, outputs, domain=domain, **settings)
        self.nodes.append(node)
        return outputs[0]

    def reshape(self, states: str, width: int) -> str:
        """To [1, any, width]."""
        return self.add("Reshape", states, self.constant([1, -1, width], np.int64))

    def norm(self, states: str, norm: Any) -> str:
        weight = self.constant(norm.weight)
        return self.add("RMSNormalization", states, weight, epsilon=norm.variance_epsilon)

    def linear(self, states: str, *layers: Any) -> list[str]:
        """Layers that read the same input share one product."""
        width = layers[0].in_features
        rotation = int8.rotation(width)
        blocks = self.add("MatMul", self.reshape(states, len(rotation)), self.constant(rotation))
        rotated, last_axis = self.reshape(blocks, width), self.constant([-1], np.int64)
        largest = self.add("ReduceMax", self.add("Abs", rotated), last_axis)
        unit, zero = self.constant(1 / int8.LARGEST, np.float32), self.constant(int8.ZERO, np.uint8)
        rounded = self.add("QuantizeLinear", self.add("Div", rotated, largest), unit, zero)
        weights = self.constant(torch.cat([layer.packed.to_dense() for layer in layers], 1))
        scales = self.constant(torch.cat([layer.scales for layer in layers]) / int8.LARGEST)
        result = self.add("MatMulIntegerToFloat", rounded, weights, largest, scales, zero)
        if layers[0].bias is not None:
            bias = torch.cat([layer.bias for layer in layers])
            result = self.add("Add", result, self.constant(bias))
        if len(layers) == 1:
            return [result]
        parts = [f"{result}.{number}" for number in range(len(layers))]
        widths = self.constant([layer.out_features for layer in layers], np.int64)
        self.add("Split", result, widths, outputs=parts, axis=-1)
        return parts

    def attention(self, states: str, own: Any, number: int) -> str:
        query, key, value = self.linear(states, own.q_proj, own.k_proj, own.v_proj)
        size, widths = own.head_dim, (own.q_proj.out_features, own.k_proj.out_features)
        if hasattr(own, "q_norm"):
            query = self.reshape(self.norm(self.reshape(query, size), own.q_norm), widths[0])
            key = self.reshape(self.norm(self.reshape(key, size), own.k_norm), widths[1])
        cached = cache_names(number)
        read = self.add(
            "GroupQueryAttention",
            *(query, key, value, *cached, "last_column", "length", "cos", "sin"),
            outputs=[f"read{number}", *(f"new_{name}" for name in cached)],
            num_heads=widths[0] // size,
            kv_num_heads=widths[1] // size,
            scale=own.scaling,
            do_rotary=1,
        )
        return self.linear(read, own.o_proj)[0]

    def layer(self, states: str, layer: Any, number: int) -> str:
        read = self.attention(self.norm(states, layer.input_layernorm), layer.self_attn, number)
        states, mlp = self.add("Add", states, read), layer.mlp
        normed = self.norm(states, layer.post_attention_layernorm)
        gate, up = self.linear(normed, mlp.gate_proj, mlp.up_proj)
        inner = self.add("Mul", self.add("QuickGelu", gate, alpha=1.0), up)  # With 1, it is SiLU.
        return self.add("Add", states, self.linear(inner, mlp.down_proj)[0])


def _write(model: Any, folder: Path) -> Path:
    from onnx import TensorProto, helper

    decoder = model.get_decoder()
    with (folder / _WEIGHTS).open("wb") as weights:
        graph, states = _Nodes(weights), "embeddings"
        for number, layer in enumerate(decoder.layers):
            states = graph.layer(states, layer, number)
        wanted = graph.norm(graph.add("Gather", states, "wanted", axis=1), decoder.norm)
        [logits] = graph.linear(wanted, model.get_output_embeddings())
        graph.add("Identity", logits, outputs=["logits"])
    cached = [name for number in range(len(decoder.layers)) for name in cache_names(number)]
    inputs = dict.fromkeys(["embeddings", "cos", "sin", *cached], TensorProto.FLOAT)
    inputs |= dict.fromkeys(["last_column", "length", "wanted"], TensorProto.INT32)
    outputs = dict.fromkeys(["logits", *(f"new_{name}" for name in cached)], TensorProto.FLOAT)
    ends = (
        [helper.make_tensor_value_info(name, kind, None) for name, kind in each.items()]
        for each in (inputs, outputs)
    )
    versions = [helper.make_opsetid("", 23), helper.make_opsetid(_EXTRA_DOMAIN, 1)]
    whole = helper.make_graph(graph.nodes, "pass", *ends, graph.constants)
    path = folder / "pass.onnx"
    path.write_bytes(
        helper.make_model(whole, opset_imports=versions, ir_version=11).SerializeToString()
    )
    return path


def open_session(model: Any) -> Any:
    """It takes `embeddings` [1, tokens, hidden], and gives the `logits` after the `wanted` tokens.

    `keysN` and `valuesN` are one row's cache, [1, heads, room, size], of which `length` columns are
    filled after the pass. `cos` and `sin` hold the rotary angles of each column.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its wheels would report their use to Microsoft.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = _write(model, Path(folder))
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
