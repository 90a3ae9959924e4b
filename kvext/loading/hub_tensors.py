"""A Hugging Face checkpoint's tensors, under the names that a text-only one with a tensor for each
expert would give them."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from kvext.errors import InputError
from kvext.loading.safetensors_files import SafetensorsFiles
from kvext.nn.architecture import LAYER, Architecture
from kvext.ops.quantized import MXFP4, Groups, QuantizedWeight, Weight, mxfp4_groups, nibbles

# What a multimodal checkpoint has in place of "model."
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "model.text_model.")
_EXPERT = re.compile(r"(.+\.mlp\.experts)\.(\d+)\.(gate_up_proj|down_proj)\.(weight|bias)")
_FUSED = LAYER + "mlp.experts.{expert}."


class HubTensors:
    def __init__(self, files: SafetensorsFiles, arch: Architecture) -> None:
        self._files, self._is_transposed = files, arch.layout.transposed_experts
        table = arch.layout.embedding.removeprefix("model.") + ".weight"
        self._prefix = next((p for p in _PREFIXES if p + table in files), "model.")

    def fitted(self, arch: Architecture) -> Architecture:
        """With the layout of experts that are stored as one tensor, if they are."""
        layers = (index for index, kind in enumerate(arch.layers) if kind.has_experts)
        if (_FUSED + "gate_up_proj.weight").format(layer=next(layers, 0), expert=0) not in self:
            return arch
        router = arch.layout.router.replace("block_sparse_moe", "mlp")
        up, down = (_FUSED + "gate_up_proj",), _FUSED + "down_proj"
        return replace(
            arch, layout=replace(arch.layout, router=router, expert_up=up, expert_down=down)
        )

    def __contains__(self, name: object) -> bool:
        return self._place(str(name)) is not None

    def __getitem__(self, name: str) -> Weight:
        if (place := self._place(name)) is None:
            raise KeyError(name)
        stored, expert = place
        if expert is None:
            return self._files[stored]
        tensor = self._part(stored, expert)
        if not stored.endswith("_blocks"):
            return tensor.T if self._is_transposed and tensor.ndim == 2 else tensor
        scales = self._part(stored.removesuffix("_blocks") + "_scales", expert)
        are_bytes = tensor.dtype == scales.dtype == torch.uint8
        if not are_bytes or scales.ndim != 2 or tensor.shape != (*scales.shape, 16):
            raise InputError(f"{stored} and its scales are not MXFP4's bytes, in blocks of 16")
        return QuantizedWeight(MXFP4, scales.shape[1] * 32, (tensor, scales), _groups)

    def _place(self, name: str) -> tuple[str, int | None] | None:
        """The stored tensor's name, and the expert whose part of it is meant."""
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
        if name not in self._files or (whole := self._files[name]).ndim < 2 or expert >= len(whole):
            raise InputError(f"the checkpoint has no tensor {name} with an expert {expert}")
        return whole[expert]


def _groups(blocks: Tensor, exponents: Tensor) -> Groups:
    return mxfp4_groups(nibbles(blocks), exponents)
