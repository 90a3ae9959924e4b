"""Looking things up in an ONNX graph, and refusing whatever is not as expected."""

import contextlib
import math
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvext.checks import INT32_MAX
from kvext.errors import InputError, import_extra
from kvext.nn.source import Source

Node = Any  # onnx.NodeProto
ANY = None  # as an attribute's allowed values

# By their numbers in ONNX.
_FLOAT_TYPES = {1: torch.float32, 10: torch.float16, 16: torch.bfloat16}
UINT8 = 2
_TYPES = _FLOAT_TYPES | {UINT8: torch.uint8, 6: torch.int32, 7: torch.int64}


class Graph:
    def __init__(self, source: Source, name: str) -> None:
        self._onnx = import_extra("onnx", "onnx")
        self._source, self._name = source, name
        data = source.file(name).read_bytes()
        try:
            graph = self._onnx.load_model_from_string(data).graph
        except Exception as error:  # protobuf's, which is not ours to import
            raise source.damaged(name, error) from error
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
        """Any field of any node can be absent or of another type."""
        try:
            yield
        except InputError:
            raise
        except (LookupError, ValueError, AttributeError, TypeError, ArithmeticError) as error:
            raise self.error(f"the graph is malformed ({error!r:.200})") from error

    def uncast(self, value: str) -> str:
        """Looks through changes of precision."""
        for _ in range(len(self._producers)):
            node = self._producers.get(value)
            if (
                node is None
                or node.op_type != "Cast"
                or self.attribute(node, "to") not in _FLOAT_TYPES
            ):
                break
            value = self.input(node, 0)
        return value

    def is_made_by(self, value: str, operator: str) -> bool:
        node = self._producers.get(self.uncast(value))
        return node is not None and node.op_type == operator

    def node(
        self, value: str, operator: str, n_inputs: int, /, **allowed: Collection[Any] | None
    ) -> Node:
        """The node that makes `value`. It may have no further inputs and no other attributes."""
        if (node := self._producers.get(self.uncast(value))) is None:
            raise self.error(f"{value!r} should come from a {operator} node, but no node makes it")
        if node.op_type != operator:
            is_quantised = "NBits" in node.op_type or "Quantize" in node.op_type
            hint = "; export in fp32, fp16 or plain int4" if is_quantised else ""
            raise self.refuse(node, f"a {operator} node should stand there{hint}")
        if any(node.input[n_inputs:]):
            raise self.refuse(node, f"it has more than {n_inputs} inputs")
        for attribute in node.attribute:
            values, found = allowed.get(attribute.name, ()), self.attribute(node, attribute.name)
            if values is not ANY and found not in values:
                raise self.refuse(node, f"its {attribute.name} is {found!r:.60}")
        return node

    def input(self, node: Node, index: int) -> str:
        """Empty if it is absent."""
        return str(node.input[index]) if index < len(node.input) else ""

    def attribute(self, node: Node, name: str, default: Any = None) -> Any:
        found = [attribute for attribute in node.attribute if attribute.name == name]
        return self._onnx.helper.get_attribute_value(found[0]) if found else default

    def number(self, node: Node, name: str, default: float, low: float = 0) -> Any:
        """An attribute of the default's type."""
        found = self.attribute(node, name, default)
        if type(found) is not type(default) or not low <= found <= INT32_MAX:
            raise self.refuse(node, f"its {name} is {found!r:.60}")
        return found

    def stored(self, value: str) -> Any:
        """The TensorProto of a constant."""
        if (value := self.uncast(value)) in self._initializers:
            return self._initializers[value]
        return self.attribute(self.node(value, "Constant", 0, value=ANY), "value")

    def branch_outputs(self, node: Node, branch: str) -> list[Any]:
        """The TensorProtos of an If node's branch, which must hold nothing but constants."""
        graph = self.attribute(node, branch)
        constants = {tensor.name: tensor for tensor in graph.initializer}
        for inner in graph.node:
            if inner.op_type != "Constant":
                raise self.refuse(inner, "a Constant node should stand there")
            constants[inner.output[0]] = self.attribute(inner, "value")
        return [constants[output.name] for output in graph.output]

    def tensor(self, stored: Any) -> Tensor:
        """External data is mapped, and leaves memory along with the tensor."""
        if stored.data_type not in _TYPES:
            kind = self._onnx.TensorProto.DataType.Name(stored.data_type)
            raise self.error(f"{stored.name} is {kind}, but must be float32, float16 or bfloat16")
        dtype = _TYPES[stored.data_type]
        if min(stored.dims, default=1) < 1:
            raise self.error(f"{stored.name} has shape {list(stored.dims)}")
        n_bytes = math.prod(stored.dims) * dtype.itemsize
        if stored.data_location != self._onnx.TensorProto.EXTERNAL:
            raw = np.frombuffer(
                bytearray(self._onnx.numpy_helper.to_array(stored).tobytes()), np.uint8
            )
        else:
            entries = {entry.key: entry.value for entry in stored.external_data}
            name = str(PurePosixPath(self._name).parent / entries["location"])
            path, offset = self._source.file(name), int(entries.get("offset", 0))
            # A link may leave the folder only for where the graph's own file is: the hub's cache.
            real, own = path.resolve(), self._source.file(self._name)
            if not (
                real.is_relative_to(own.parent.resolve()) or real.parent == own.resolve().parent
            ):
                raise self.error(f"{name} is a link that leads outside the model's folder")
            if not 0 <= offset <= path.stat().st_size - n_bytes:
                raise self._source.damaged(name, f"{stored.name} lies past its end")
            raw = np.memmap(path, np.uint8, "c", offset, n_bytes)
            if offset % dtype.itemsize:
                raw = np.array(raw)
        return torch.from_numpy(raw).view(dtype).view(tuple(stored.dims))

    def integers(self, value: str) -> list[int]:
        return self.tensor(self.stored(value)).flatten().tolist()
