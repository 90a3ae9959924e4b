"""Hides the differences between the forms in which the Hugging Face hub has a model."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.loading.safetensors_files import SafetensorsFiles
from kvext.nn.architecture import Architecture
from kvext.nn.layers.experts import Experts
from kvext.nn.names import LAYER, TensorNames
from kvext.ops.quantized import MXFP4, Groups, QuantizedWeight, Weight, mxfp4_groups, nibbles

# A multimodal checkpoint has one of the later prefixes in place of "model.".
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "model.text_model.")
_EXPERT = re.compile(r"(.+\.mlp\.experts)\.(\d+)\.(gate_up_proj|down_proj)\.(weight|bias)")
_FUSED = LAYER + "mlp.experts.{expert}."


class HubTensors:
    """A folder's tensors, named as if the model were text-only and had a tensor for each expert."""

    def __init__(self, files: SafetensorsFiles, arch: Architecture) -> None:
        self._files = files
        self._arch = arch
        table = arch.hub_names.embedding.removeprefix("model.") + ".weight"
        self._prefix = next((p for p in _PREFIXES if p + table in files), "model.")

    def names(self) -> TensorNames:
        """Return the family's names, adjusted if each layer's experts are stored as one tensor."""
        names = self._arch.hub_names
        feed_forwards = enumerate(layer.feed_forward for layer in self._arch.layers)
        first = next((index for index, each in feed_forwards if isinstance(each, Experts)), 0)
        up = _FUSED + "gate_up_proj"
        if f"{up}.weight".format(layer=first, expert=0) not in self:
            return names
        router = names.router.replace("block_sparse_moe", "mlp")
        return replace(names, router=router, expert_up=(up,), expert_down=_FUSED + "down_proj")

    def __contains__(self, name: object) -> bool:
        return self._locate(str(name)) is not None

    def __getitem__(self, name: str) -> Weight:
        if (found := self._locate(name)) is None:
            raise KeyError(name)
        stored, expert = found
        if expert is None:
            return self._files[stored]
        tensor = self._part(stored, expert)
        if not stored.endswith("_blocks"):
            is_transposed = self._arch.hub_names.transposed_experts and tensor.ndim == 2
            return tensor.T if is_transposed else tensor
        scales = self._part(stored.removesuffix("_blocks") + "_scales", expert)
        are_bytes = tensor.dtype == scales.dtype == torch.uint8
        if not are_bytes or scales.ndim != 2 or tensor.shape != (*scales.shape, 16):
            raise InputError(f"{stored} and its scales are not MXFP4's bytes, in blocks of 16")
        return QuantizedWeight(MXFP4, scales.shape[1] * 32, (tensor, scales), _groups)

    def _locate(self, name: str) -> tuple[str, int | None] | None:
        """Return the stored tensor's name, and the expert whose part of it is meant, if any."""
        if name.startswith("model."):
            name = self._prefix + name.removeprefix("model.")
        for stored in name, f"language_model.{name}":
            if stored in self._files:
                return stored, None
        if match := _EXPERT.fullmatch(name):
            for ending in ["_bias"] if match[4] == "bias" else ["", "_blocks"]:
                if (stored := f"{match[1]}.{match[3]}{ending}") in self._files:
                    return stored, int(match[2])
        return None

    def _part(self, name: str, expert: int) -> Tensor:
        if name in self._files:
            whole = self._files[name]
            if whole.ndim >= 2 and expert < len(whole):
                return whole[expert]
        raise InputError(f"the checkpoint has no tensor {name} with an expert {expert}")


def _groups(blocks: Tensor, exponents: Tensor) -> Groups:
    return mxfp4_groups(nibbles(blocks), exponents)
