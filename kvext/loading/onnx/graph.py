"""Looks things up in an ONNX graph, and refuses whatever is not as expected."""

import contextlib
import math
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvext.checks import INT32_MAX, ceil_div
from kvext.errors import InputError, import_extra
from kvext.loading.source import Source
from kvext.ops.quantized import nibbles

Node = Any  # onnx.NodeProto
ANY = None  # allows any value of an attribute

# The element types, by their numbers in ONNX.
FLOAT_TYPES = {1: torch.float32, 10: torch.float16, 16: torch.bfloat16}
UINT8, INT8, UINT4, INT4 = 2, 3, 21, 22
_TYPES = FLOAT_TYPES | {UINT8: torch.uint8, INT8: torch.int8, 6: torch.int32, 7: torch.int64}
_DOMAINS = ("", "ai.onnx", "com.microsoft")
# The exporter's options that kvext refuses, by what each leaves in a graph or takes from it.
_OPTIONS = {
    "logits": "exclude_lm_head",
    "inputs_embeds": "exclude_embeds",
    "PagedAttention": "use_paged_attention",
    "weight_prepacked": "matmulnbits_weights_prepacked",
    "k_quant_type": "kv_cache_quant_scheme",
    "kv_cache_bit_width": "kv_cache_quant_scheme",
}


class Graph:
    """An ONNX model's nodes and tensors. A *value* is the name of a node's input or output."""

    def __init__(self, source: Source, name: str) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self._source = source
        self._name = name
        data = source.file(name).read_bytes()
        try:
            model = self._onnx.load_model_from_string(data)
        except Exception as error:  # the error is protobuf's, which kvext does not import
            raise source.damaged(name, error) from error
        graph = model.graph
        if model.functions:  # one could give an operator's name another meaning
            raise self.error(f"it defines a function of its own, {model.functions[0].name}")
        self.inputs = [str(value.name) for value in graph.input]
        self.opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._producers = {output: node for node in graph.node for output in node.output if output}
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}

    def error(self, problem: str) -> InputError:
        return InputError(f"{self._name} in {self._source.name}: {problem}")

    def refuse(self, node: Node, problem: str) -> InputError:
        return self.error(
            f"kvext does not recognise the {node.op_type} node {node.name}: {problem}"
        )

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Report the errors that a missing or mistyped field causes as a malformed graph."""
        try:
            yield
        except InputError:
            raise
        except (
            LookupError,
            ValueError,
            AttributeError,
            TypeError,
            ArithmeticError,
            RecursionError,
        ) as error:
            raise self.error(f"the graph is malformed ({error!r:.200})") from error

    def uncast(self, value: str) -> str:
        """Follow a value back through any casts between floating-point types."""
        for _ in range(len(self._producers)):
            node = self._producers.get(value)
            if (
                node is None
                or node.op_type != "Cast"
                or self.attribute(node, "to") not in FLOAT_TYPES
            ):
                break
            value = self.input(node, 0)
        return value

    def producer(self, value: str) -> Node | None:
        return self._producers.get(value)

    def is_made_by(self, value: str, operator: str) -> bool:
        node = self._producers.get(self.uncast(value))
        return node is not None and node.op_type == operator

    def node(
        self, value: str, operator: str, n_inputs: int, /, **allowed: Collection[Any] | None
    ) -> Node:
        """Return the node that makes `value`, and check that it is the expected operator.

        It may have at most `n_inputs` inputs, and only the attributes and values in `allowed`.
        """
        if (node := self._producers.get(self.uncast(value))) is None:
            raise self.error(
                f"{value!r} should come from a {operator} node, but no node makes it{_hint(value)}"
            )
        if node.op_type != operator:
            raise self.refuse(node, f"a {operator} node should stand there{_hint(node.op_type)}")
        if node.domain not in _DOMAINS:
            raise self.refuse(node, f"its domain is {node.domain!r:.60}")
        if any(node.input[n_inputs:]):
            raise self.refuse(node, f"it has more than {n_inputs} inputs")
        for attribute in node.attribute:
            values = allowed.get(attribute.name, ())
            found = self.attribute(node, attribute.name)
            if values is not ANY and found not in values:
                raise self.refuse(
                    node, f"its {attribute.name} is {found!r:.60}{_hint(attribute.name)}"
                )
        return node

    def input(self, node: Node, index: int) -> str:
        """Return the name of that input, or an empty string if the node lacks it."""
        return str(node.input[index]) if index < len(node.input) else ""

    def attribute(self, node: Node, name: str, default: Any = None) -> Any:
        found = [attribute for attribute in node.attribute if attribute.name == name]
        return self._onnx.helper.get_attribute_value(found[0]) if found else default

    def number(self, node: Node, name: str, default: float, low: float = 0) -> Any:
        """Return a numeric attribute, which must have the same type as `default`."""
        found = self.attribute(node, name, default)
        if type(found) is not type(default) or not low <= found <= INT32_MAX:
            raise self.refuse(node, f"its {name} is {found!r:.60}")
        return found

    def stored(self, value: str) -> Any:
        """Return the TensorProto of a constant."""
        value = self.uncast(value)
        if value in self._initializers:
            return self._initializers[value]
        return self.attribute(self.node(value, "Constant", 0, value=ANY), "value")

    def branch_outputs(self, node: Node, branch: str) -> list[Any]:
        """Return the TensorProtos of an If node's branch, which must hold only constants."""
        graph = self.attribute(node, branch)
        constants = {tensor.name: tensor for tensor in graph.initializer}
        for inner in graph.node:
            if inner.op_type != "Constant":
                raise self.refuse(inner, "a Constant node should stand there")
            constants[inner.output[0]] = self.attribute(inner, "value")
        return [constants[output.name] for output in graph.output]

    def tensor(self, stored: Any) -> Tensor:
        """Read a TensorProto. External data is mapped, and leaves memory along with the tensor."""
        if stored.data_type not in _TYPES:
            kind = self._onnx.TensorProto.DataType.Name(stored.data_type)
            raise self.error(f"{stored.name} is {kind}, but must be float32, float16 or bfloat16")
        dtype = _TYPES[stored.data_type]
        return self.raw(stored, 8 * dtype.itemsize).view(dtype).view(tuple(stored.dims))

    def codes(self, stored: Any) -> Tensor:
        """Return the bits of a 4-bit or 8-bit tensor's elements, each in a byte of its own."""
        raw = (
            nibbles(self.raw(stored, 4))
            if stored.data_type in (UINT4, INT4)
            else self.raw(stored, 8)
        )
        return raw[: math.prod(stored.dims)].view(tuple(stored.dims))

    def array(self, stored: Any) -> NDArray[Any]:
        tensor = self.tensor(stored)
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()

    def raw(self, stored: Any, element_bits: int) -> Tensor:
        """Return the bytes of a TensorProto."""
        if min(stored.dims, default=1) < 1:
            raise self.error(f"{stored.name} has shape {list(stored.dims)}")
        n_bytes = ceil_div(math.prod(stored.dims) * element_bits, 8)
        if stored.data_location != self._onnx.TensorProto.EXTERNAL:
            array = self._onnx.numpy_helper.to_array(stored)
            data = self._onnx.numpy_helper.from_array(array).raw_data
            return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))
        entries = {entry.key: entry.value for entry in stored.external_data}
        name = str(PurePosixPath(self._name).parent / entries["location"])
        path = self._source.data_file(name, self._name)
        offset = int(entries.get("offset", 0))
        if not 0 <= offset <= path.stat().st_size - n_bytes:
            raise self._source.damaged(name, f"{stored.name} lies past its end")
        if int(entries.get("length", n_bytes)) != n_bytes:
            raise self.error(f"{stored.name} has a length that does not fit its shape")
        raw = np.memmap(path, np.uint8, "c", offset, n_bytes)
        return torch.from_numpy(np.array(raw) if offset * 8 % element_bits else raw)

    def integers(self, value: str) -> list[int]:
        return self.tensor(self.stored(value)).flatten().tolist()


def _hint(name: str) -> str:
    return f"; export it without {_OPTIONS[name]}" if name in _OPTIONS else ""
