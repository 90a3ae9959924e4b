"""Folders made by onnxruntime-genai's own exporter, kept between runs because it is slow."""

import functools
import hashlib
import shutil
from dataclasses import replace

import torch
from filelock import FileLock

from tests import peer
from tests.checkpoints import SMOL_135M, hub_folder, tiny


@functools.cache
def exported(name, precision="fp32", provider="cpu", options=""):
    checkpoint = tiny(name, torch.float16 if precision == "fp16" else torch.float32)
    files = [checkpoint.folder / file for file in ("config.json", "model.safetensors")]
    recipe = b"".join(file.read_bytes() for file in files) + options.encode()
    digest = hashlib.sha256(recipe).hexdigest()[:12]
    target = peer.EXPORTS / f"{name}-{precision}-{provider}-{digest}"
    with FileLock(f"{target}.lock"):
        if not (target / "finished").exists():
            source = shutil.copytree(checkpoint.folder, target / "source", dirs_exist_ok=True)
            for file in ("tokenizer.json", "tokenizer_config.json"):  # it insists on some
                shutil.copy(hub_folder(SMOL_135M) / file, source)
            peer.export(source, target, precision, provider, options)
            shutil.rmtree(source)
    return replace(checkpoint, folder=target)
