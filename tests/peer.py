"""onnxruntime-genai: exporting a model for it, and loading that on a given number of threads."""

import json
import logging
import multiprocessing
import os
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock
from huggingface_hub import hf_hub_download

EXPORTS = Path(__file__).parents[1] / "build" / "exports"
_BUILDER = "onnxruntime_genai.models.builder"

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def module() -> ModuleType:
    import onnxruntime_genai

    assert onnxruntime_genai.__name__ == "onnxruntime_genai", "another module has taken its place"
    return onnxruntime_genai


def hub_folder(repository: str) -> Path:
    for name in "generation_config.json", "tokenizer.json", "tokenizer_config.json":
        hf_hub_download(repository, name)
    hf_hub_download(repository, "model.safetensors")
    return Path(hf_hub_download(repository, "config.json")).parent


def _run_builder(arguments: list[str], log: Path) -> None:
    logging.disable(logging.INFO)
    with log.open("w") as file, redirect_stdout(file), redirect_stderr(file):
        sys.argv[1:] = arguments
        runpy.run_module(_BUILDER, run_name="__main__")


def export(
    folder: Path, target: Path, precision: str = "fp32", provider: str = "cpu", options: str = ""
) -> Path:
    """`options` are the builder's extra ones. Does nothing if `target` holds a finished export."""
    if not (finished := target / "finished").exists():
        target.mkdir(parents=True, exist_ok=True)
        arguments = ["-i", folder, "-o", target, "-p", precision, "-e", provider]
        arguments += ["-c", target / "cache", "--extra_options", "hf_token=false", *options.split()]
        # Its imports take far longer than a small export, so one server does them once.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([_BUILDER])
        log = target / "export.log"
        process = context.Process(target=_run_builder, args=(list(map(str, arguments)), log))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"the export failed: see {log}")
        finished.touch()
    return target


def exported(repository: str, precision: str = "fp32") -> Path:
    target = EXPORTS / f"{repository.replace('/', '--')}-{precision}"
    with FileLock(f"{target}.lock"):
        return export(hub_folder(repository), target, precision)


def load(folder: Path, threads: int) -> Any:
    config = module().Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    return module().Model(config)
