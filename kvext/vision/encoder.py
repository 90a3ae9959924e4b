"""Loads a family's image encoder from a checkpoint, and runs it with or without an adapter."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvext.errors import InputError
from kvext.loading.encoder_tensors import EncoderTensors, encoder_name
from kvext.loading.source import Source
from kvext.nn.adapter import Adapter
from kvext.settings import Settings
from kvext.vision import families, phi
from kvext.vision.families import Family
from kvext.vision.pictures import Picture
from kvext.vision.pixels import Pixels, processor_settings

# By the model_type in config.json. Each takes that config and the image processor's settings.
FAMILIES: dict[str, Callable[[Settings, Settings], Family]] = {
    "gemma3": families.Gemma3,
    "gemma4": families.Gemma4,
    "gemma4_unified": families.Gemma4Unified,
    "idefics3": families.SmolVlm,
    "llava": families.Llava,
    "phi3_v": phi.Phi3Vision,
    "qwen3_5": families.Qwen,
    "qwen3_5_moe": families.Qwen,
    "smolvlm": families.SmolVlm,
}


class Encoder:
    """Holds an image processor, a vision tower and its projection. One thread at a time uses it."""

    def __init__(
        self, source: Source, config: Settings, device: torch.device, dtype: torch.dtype
    ) -> None:
        settings = processor_settings(source)
        try:
            # On the meta device, the modules get their shapes and no memory.
            with torch.inference_mode(False), torch.device("meta"):
                self._family = FAMILIES[config.text("model_type")](config, settings)
        except InputError:
            raise
        except Exception as error:  # transformers raises errors of many kinds for a bad config
            raise InputError(
                f"transformers cannot build the image encoder of {source.name}: {error}"
            ) from error
        self._device = device
        self._dtype = dtype
        with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            _load(self._family.module, EncoderTensors(source), device, dtype)

    def pixels(self, picture: Picture) -> Pixels:
        image = picture.rgb()
        try:
            with torch.device("cpu"):
                return self._family.pixels(image)
        except ValueError as error:
            raise InputError(f"the model's processor refuses {picture.name}: {error}") from error

    def vectors(self, pixels: Pixels, adapter: Adapter | None) -> Tensor:
        """Return the vectors of all of an image's spans: float32 [n, hidden_size], on the host."""
        with (
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
            self._adapted(adapter),
        ):
            tensors = {name: self._moved(tensor) for name, tensor in pixels.tensors.items()}
            vectors = self._family.vectors(tensors).to("cpu", torch.float32).contiguous()
        n_expected = sum(pixels.layout.sizes)
        if len(vectors) != n_expected:
            raise InputError(
                f"the model's image encoder gives {len(vectors)} vectors, but its processor's "
                f"settings make room for {n_expected}"
            )
        if not vectors.isfinite().all():
            raise InputError("the model's image encoder gives NaN or infinity for this image")
        return vectors

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

    @contextlib.contextmanager
    def _adapted(self, adapter: Adapter | None) -> Iterator[None]:
        """Add the adapter's updates to the outputs of the modules that it adapts."""
        updates = adapter.encoder_parts if adapter else {}
        with contextlib.ExitStack() as hooks:
            for name, module in self._family.module.named_modules():
                pair = updates.get(encoder_name(f"{name}.weight") or "")
                if pair:
                    add = partial(_with_update, self._moved(pair[0]), self._moved(pair[1]))
                    hooks.enter_context(module.register_forward_hook(add))
            yield


def _with_update(a: Tensor, b: Tensor, _module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output + nn.functional.linear(nn.functional.linear(inputs[0], a), b)


def _load(module: Any, stored: EncoderTensors, device: torch.device, dtype: torch.dtype) -> None:
    """Give a module that was built on the meta device its weights, and move it to the device."""
    wanted = module.state_dict()
    # Tables such as rope's frequencies are in no checkpoint. transformers computes them when it
    # initialises a model. That also initialises the weights, at no cost on the meta device.
    for name, buffer in list(module.named_buffers()):
        if name not in wanted:
            _set(module, name, torch.empty_like(buffer, device="cpu"))
    for part in module.modules():
        if hasattr(part, "initialize_weights"):
            part.initialize_weights()
    for name, buffer in list(module.named_buffers()):
        if name not in wanted:
            _set(module, name, buffer.to(device))

    weights = {}
    for name, empty in wanted.items():
        tensor = stored[name]
        if tensor.shape != empty.shape:
            raise InputError(
                f"the image encoder's tensor {name} has shape {list(tensor.shape)}, "
                f"but the config gives {list(empty.shape)}"
            )
        # Without a copy, the tensor might be a view of the file.
        weights[name] = tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)
    module.load_state_dict(weights, assign=True)
    module.eval()


def _set(module: nn.Module, name: str, buffer: Tensor) -> None:
    owner, _, own_name = name.rpartition(".")
    setattr(module.get_submodule(owner), own_name, buffer)
