"""LoRA adapters for one model, by name."""

import os

from kvext.checks import checked_type
from kvext.errors import InputError, shown
from kvext.loading.source import Source
from kvext.model import Model, core_of


class Adapters:
    """Holds one model's LoRA adapters by name, as in onnxruntime-genai, but read from peft."""

    def __init__(self, model: Model) -> None:
        self._core = core_of(model)
        self._by_name = self._core.adapters_of.setdefault(self, {})

    def load(self, path: str | os.PathLike[str], name: str) -> None:
        """Read an adapter from a peft folder or hub id, and give it that name."""
        checked_type("name", name, str, "a string")
        checked_type("path", path, str | os.PathLike, "a folder or a hub id")
        if name in self._by_name:
            raise InputError(f"the adapter {shown(name)} is already loaded: unload it first")
        if os.fspath(path).endswith(".onnx_adapter"):
            raise InputError(
                "kvext does not read .onnx_adapter files: give the peft folder that it was made "
                "from, and a model that was exported without --adapter_path"
            )
        source = Source(path, holds="adapter")
        if source.gguf:
            raise InputError("kvext does not read GGUF adapters: give the peft folder instead")
        self._by_name[name] = self._core.read_adapter(source)

    def unload(self, name: str) -> None:
        """Forget the name. Whatever is using the adapter keeps it until it is done."""
        checked_type("name", name, str, "a string")
        self._core.adapter(self, name)
        del self._by_name[name]
