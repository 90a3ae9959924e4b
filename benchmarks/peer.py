"""onnxruntime-genai: exporting a model for it, and loading that on a given number of threads."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from huggingface_hub import hf_hub_download

EXPORTS = Path(__file__).parents[1] / "build" / "exports"


def module() -> ModuleType:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai

    return onnxruntime_genai


def hub_folder(repository: str) -> Path:
    for name in "generation_config.json", "tokenizer.json", "tokenizer_config.json":
        hf_hub_download(repository, name)
    hf_hub_download(repository, "model.safetensors")
    return Path(hf_hub_download(repository, "config.json")).parent


def export(folder: Path, target: Path, precision: str = "fp32") -> Path:
    """Does nothing if `target` already holds a finished export."""
    if not (finished := target / "finished").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        arguments = ["-i", folder, "-o", target, "-p", precision, "-c", target / "cache"]
        done = subprocess.run(
            [*builder, *arguments, "--extra_options", "hf_token=false"],
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"the export failed:\n{done.stderr[-2000:]}")
        finished.touch()
    return target


def exported(repository: str) -> Path:
    return export(hub_folder(repository), EXPORTS / repository.replace("/", "--"))


def load(folder: Path, threads: int) -> Any:
    config = module().Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    return module().Model(config)
