"""Writes a Hugging Face folder as GGUF files for llama.cpp. By default they carry no vocabulary."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import gguf
import torch
import transformers

from tests import gguf_form


def write_f16(
    folder: Path,
    out: str,
    vocabulary: Callable[[gguf.GGUFWriter], None] = lambda writer: writer.add_tokenizer_model(
        "none"
    ),
) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    writer = gguf.GGUFWriter(out, gguf_form.family_of(model.config))
    gguf_form.write_settings(writer, model.config)
    writer.add_vocab_size(model.config.vocab_size)
    vocabulary(writer)
    for name, weight, order in gguf_form.tensors(model):
        dtype = torch.float16 if gguf_form.is_matrix(name, weight) else torch.float32
        writer.add_tensor(name, weight[order].to(dtype).contiguous().numpy())
    gguf_form.finish(writer)


def quantize(source: str, out: str, kind: str) -> None:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(source.encode(), out.encode(), ctypes.byref(params)):
        raise RuntimeError(f"could not write {out}")


def files(folder: Path, target: Path, kinds: Sequence[str] = ("Q8_0", "Q4_0")) -> dict[str, Path]:
    """By precision: F16, and those kinds. Those that `target` already holds are kept."""
    paths = {kind: target / f"{kind}.gguf" for kind in ("F16", *kinds)}
    target.mkdir(parents=True, exist_ok=True)
    for kind, path in paths.items():
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind == "F16":
                write_f16(folder, str(partial))
            else:
                quantize(str(paths["F16"]), str(partial), kind)
            partial.rename(path)
    return paths
