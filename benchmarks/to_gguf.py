"""Writes a Llama-family folder as GGUF files for llama.cpp. They carry no vocabulary."""

import ctypes
import json
import logging
from collections.abc import Sequence
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file


def interleave_rotary_halves(weight: torch.Tensor, n_heads: int) -> torch.Tensor:
    """llama.cpp rotates adjacent pairs; Hugging Face rotates a head's two halves."""
    return weight.unflatten(0, (n_heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def write_f16(folder: Path, out: str) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in sorted(folder.glob("*.safetensors")):
        for name, weight in load_file(shard).items():
            if (kind := name.split(".")[-2]) in heads:
                weight = interleave_rotary_halves(weight, heads[kind])
            weight = weight.half() if weight.ndim == 2 else weight.float()
            writer.add_tensor(names.get_name(name, (".weight",)), weight.contiguous().numpy())
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
