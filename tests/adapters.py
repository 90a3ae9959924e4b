"""Random LoRA adapters for the small checkpoints, made by peft, which is also their oracle."""

import copy
import functools

import torch

from tests.checkpoints import Checkpoint, new_folder, tiny


@functools.cache
def tiny_adapter(name, targets="all-linear", seed=0, **settings):
    """Its folder is the adapter's, and its reference is the model with the adapter."""
    import peft

    settings = {k: dict(v) if k.endswith("_pattern") else v for k, v in settings.items()}
    targets = targets if isinstance(targets, str) else list(targets)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets} | settings)
    model = peft.get_peft_model(copy.deepcopy(tiny(name).reference), config).eval()
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "lora_" in key:
                parameter.copy_(torch.randn(parameter.shape, generator=random) / 10)
    model.save_pretrained(folder := new_folder())
    return Checkpoint(folder, model)
