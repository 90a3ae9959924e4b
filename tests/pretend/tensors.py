"""Host tensors that say they are on cuda:0, and follow torch's rules for tensors that are.

A mark on a storage says where it is, so views inherit it.
"""

import warnings
from types import GetSetDescriptorType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import kvext

GPU = torch.device("cuda", 0)

_PLACE = {"device": GPU, "is_cuda": True, "is_cpu": False}
_ONLY_DESCRIBE = {
    *("__set__", "__len__", "__hash__", "data_ptr", "dim", "numel", "size", "stride"),
    *("storage_offset", "untyped_storage", "is_contiguous", "is_floating_point"),
    *("device", "_parse_to", "_has_compatible_shallow_copy_type"),
}
_READ_VALUES = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "unique", "masked_select"),
}
_TAKE_ONLY_A_SHAPE = {"view_as", "expand_as", "reshape_as"}
_FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
_MOST_POISONED_BYTES = 256 << 20  # tests of large offsets count on untouched memory being free


class Memory:
    """The device's, in bytes."""

    def __init__(self):
        self.total = 80 << 30
        self.used = self.ever_allocated = 0


memory = Memory()


class _Allocation:
    def __init__(self, n_bytes):
        self._n_bytes = 0
        if memory.used + n_bytes > memory.total:
            raise torch.OutOfMemoryError(f"the pretend device has no room for {n_bytes} bytes")
        self._n_bytes = n_bytes
        memory.used += n_bytes
        memory.ever_allocated += n_bytes

    def __del__(self, memory=memory):
        memory.used -= self._n_bytes


def _has_mark(tensor, mark):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), mark)


def _is_on_gpu(tensor):
    return _has_mark(tensor, "on_gpu")


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _placed(result):
    for tensor in _tensors([result]):
        if not tensor.is_meta and tensor.layout == torch.strided and not _is_on_gpu(tensor):
            storage = tensor.untyped_storage()
            storage.on_gpu = _Allocation(storage.nbytes())
    return result


def _is_cuda(device):
    if device is None or (device := torch.device(device)).type != "cuda":
        return False
    if device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return True


class PretendTensors(TorchFunctionMode):
    warns_of_waits = False  # as torch.cuda.set_sync_debug_mode("warn") has it

    @classmethod
    def wait(cls):
        if cls.warns_of_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=3)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = getattr(function, "__name__", ""), dict(keywords or {})
        if name == "__get__":
            attribute = function.__self__
            is_place = isinstance(attribute, GetSetDescriptorType) and attribute.__name__ in _PLACE
            if is_place and _is_on_gpu(arguments[0]):
                return _PLACE[attribute.__name__]
            return function(*arguments)
        if name in _ONLY_DESCRIBE:
            return function(*arguments, **keywords)
        if getattr(function, "_qualified_op_name", "").startswith("kvext::"):
            with self:  # torch would run the operator's Python outside this mode
                return getattr(kvext.ops, name)(*arguments, **keywords)
        if special := getattr(self, f"_on_{name.strip('_')}", None):
            return special(function, *arguments, **keywords)
        return self._compute(function, *arguments, **keywords)

    def _compute(self, function, /, *arguments, **keywords):
        name, tensors = (
            getattr(function, "__name__", ""),
            [*_tensors([arguments, [*keywords.values()]])],
        )
        on_gpu = any(map(_is_on_gpu, tensors))
        if on_gpu and name not in _TAKE_ONLY_A_SHAPE:
            # A subclass, such as SDPA's causal bias, is a description and lies nowhere.
            plain = (t for t in tensors if type(t) in (Tensor, torch.nn.Parameter))
            if any(t.dim() and not t.is_meta and not _is_on_gpu(t) for t in plain):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
            if name in _READ_VALUES or (name == "where" and len(arguments) + len(keywords) == 1):
                self.wait()
        if (device := keywords.get("device")) is not None and (on_gpu := _is_cuda(device)):
            keywords["device"] = "cpu"
        result = function(*arguments, **keywords)
        if on_gpu and name in _FROM_PYTHON and not _is_on_gpu(result):
            self.wait()
            result = result.clone()
        return _placed(result) if on_gpu else result

    def _on_empty(self, function, /, *arguments, **keywords):
        """New device memory is NaN, so that a read of what was never written shows."""
        result = self._compute(function, *arguments, **keywords)
        if _is_on_gpu(result) and result.nbytes <= _MOST_POISONED_BYTES:
            result.untyped_storage().fill_(0xFF)
        return result

    _on_new_empty = _on_empty_like = _on_empty

    def _on_mm(self, function, x, y, out_dtype=None, **keywords):
        """Torch takes `out_dtype` only on CUDA, and only for float32 sums of one 16-bit type."""
        if out_dtype and _is_on_gpu(x):
            if x.dtype != y.dtype or x.itemsize != 2 or out_dtype != torch.float32:
                raise RuntimeError(f"mm cannot give {out_dtype} from {x.dtype} and {y.dtype}")
            x, y = _placed([x.float(), y.float()]) if _is_on_gpu(y) else (x, y)
        return self._compute(function, x, y, **keywords)

    def _on_get_device(self, function, tensor):
        return 0 if _is_on_gpu(tensor) else -1

    def _on_numpy(self, function, tensor, *arguments, **keywords):
        if _is_on_gpu(tensor) and not keywords.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return function(self._moved(tensor, False), *arguments, **keywords)

    _on_array = _on_numpy

    def _on_pin_memory(self, function, tensor):
        if _is_on_gpu(tensor):
            raise RuntimeError("cannot pin a CUDA tensor")
        pinned = tensor.clone()
        pinned.untyped_storage().pinned = True
        return pinned

    def _on_cpu(self, function, tensor):
        return self._moved(tensor, False)

    def _on_cuda(self, function, tensor):
        return self._moved(tensor, True)

    def _on_type_as(self, function, tensor, other):
        return self._on_to(function, tensor, other)

    def _on_to(self, function, tensor, *arguments, copy=False, **keywords):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
        if arguments and isinstance(arguments[0], Tensor) and _is_on_gpu(arguments[0]):
            device = GPU
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        to_gpu = _is_on_gpu(tensor) if device is None else _is_cuda(device)
        return self._moved(tensor, to_gpu, dtype, copy, non_blocking)

    def _moved(self, tensor, to_gpu, dtype=None, copy=False, non_blocking=False):
        self._note_copy(tensor, to_gpu, non_blocking)
        moved = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != _is_on_gpu(tensor))
        return _placed(moved) if to_gpu else moved

    def _note_copy(self, source, to_gpu, non_blocking):
        is_queued = non_blocking and _has_mark(source, "pinned")
        if to_gpu != _is_on_gpu(source) and source.numel() and not is_queued:
            self.wait()

    def _on_copy(self, function, target, source, non_blocking=False):
        self._note_copy(source, _is_on_gpu(target), non_blocking)
        return function(target, source)

    def _on_getitem(self, function, tensor, index):
        self._note_index(tensor, index)
        result = function(tensor, index)
        return _placed(result) if _is_on_gpu(tensor) else result

    def _on_setitem(self, function, tensor, index, value):
        scatters = self._note_index(tensor, index)
        if isinstance(value, Tensor) and value.dim():
            if scatters and _is_on_gpu(value) != _is_on_gpu(tensor):
                raise RuntimeError("Expected all tensors to be on the same device, in index_put")
            self._note_copy(value, _is_on_gpu(tensor), False)
        return function(tensor, index, value)

    def _note_index(self, tensor, index):
        """Returns whether it is more than a view."""
        parts = index if isinstance(index, tuple) else (index,)
        has_list = any(isinstance(part, list) for part in parts)
        indices = [part for part in _tensors(parts) if part.dim()]
        if not _is_on_gpu(tensor):
            if any(map(_is_on_gpu, indices)):
                raise RuntimeError("indices should be on cpu, like the indexed tensor")
        elif has_list or any(t.dtype == torch.bool or not _is_on_gpu(t) for t in indices):
            self.wait()
        return has_list or bool(indices)
