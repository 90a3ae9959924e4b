"""Small random checkpoints as llama.cpp's own converter writes them, with transformers as oracle.

A test that uses them must be marked `hub`. The files are kept in build/ between runs.
"""

import functools
import hashlib
import inspect
import io
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import filelock
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import checkpoints, llama_cpp_source
from tests.checkpoints import GRANITE_350M, VOCAB, hub_folder, tiny

_CONVERTER = Path(__file__).with_name("gguf_converter.py")
_FOLDER = llama_cpp_source.FOLDER.parent / "converted"
_GRANITE = "granite-vocabulary.gguf"
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
# Several value heads for each of several key heads, which the converter puts in another order.
_TILED = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_value_head_dim": 32}
_GEMMA3_TOKENIZER = {
    "add_bos_token": True,
    "chat_template": "{% for m in messages %}<start_of_turn>{{ m.content }}<end_of_turn>"
    "{% endfor %}<start_of_turn>",
}

# The generation_config.json of the case "gemma4_unified".
SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.1}
GENERATION = SAMPLING | {"suppress_tokens": list(range(10, VOCAB))}


class Case(NamedTuple):
    recipe: str
    changes: dict | None = None  # to its config, mostly for settings that GGUF has no room for
    options: str = ""  # the converter's


CASES = {
    **{
        name: Case(name)
        for name in (
            *("llama_tied", "llama_biased", "llama3", "llama_linear", "mistral_unwindowed"),
            *("mixtral", "smollm3", "granite", "gpt_oss", "lfm2", "gpt2"),
            *("qwen2", "qwen3", "qwen3_yarn", "qwen3_moe", "phi3_4k", "phi3_128k", "phi4_mini"),
            *("gemma4", "gemma4_wide", "ministral3"),
        )
    },
    # The converter derives the rope's magnitude: sqrt(1 + ln(8192 / 40) / ln 40).
    "phimoe": Case(
        "phimoe_plain",
        {
            "rope_parameters": checkpoints.longrope(
                8, original_max_position_embeddings=40, short_mscale=1.562919, long_mscale=1.562919
            )
        },
    ),
    # The converter writes only one of the two sizes of its MLP, which are equal in real models.
    "granite4": Case("granite4", {"intermediate_size": 96}),
    "gemma2": Case("gemma2", {"query_pre_attn_scalar": 16}),
    # Only its number of layers tells that the 27B model scales its queries in another way.
    "gemma2_27b": Case(
        "gemma2", {"num_hidden_layers": 46, "hidden_size": 24, "query_pre_attn_scalar": 8}
    ),
    "gemma3": Case("gemma3", {"num_hidden_layers": 6, "layer_types": [_LOCAL] * 5 + [_GLOBAL]}),
    "qwen3_5": Case("qwen3_5", _TILED),
    "qwen3_5_q8": Case("qwen3_5", _TILED | {"hidden_size": 64}, "--outtype q8_0"),
    "qwen3_5_moe": Case("qwen3_5_moe", _TILED),
    "qwen3_5_moe_fused": Case("qwen3_5_moe", options="--fuse-gate-up-exps --fuse-qkv"),
    "qwen3_5_moe_q8": Case("qwen3_5_moe", _TILED | {"num_experts_per_tok": 6}, "--outtype q8_0"),
    "gemma4_q8": Case(
        "gemma4", {"hidden_size": 64, "hidden_size_per_layer_input": 32}, "--outtype q8_0"
    ),
    "gemma4_unified": Case("gemma4_unified"),
    # Mistral Small 3.1 has this form: Ministral 3's architecture in GGUF, but a plain rope.
    "mistral_small": Case("mistral_unwindowed"),
    "llama_fused": Case("llama_biased", options="--fuse-qkv"),
    "gemma4_fused": Case("gemma4", options="--fuse-qkv"),
}


def converted(name):
    """Return the case's checkpoint, with the GGUF file as its folder."""
    return replace(_source(name), folder=_files() / f"{name}.gguf")


def granites_vocabulary():
    """Return a file without weights, made from the real Granite 4."""
    return _files() / _GRANITE


def _convert(command_lines):
    jobs = json.dumps([list(map(str, line)) for line in command_lines])
    command = [sys.executable, _CONVERTER, llama_cpp_source.root(), jobs]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@functools.cache
def _source(name):
    recipe, changes, _ = CASES[name]
    return checkpoints.variant(recipe, changes) if changes else tiny(recipe)


@functools.cache
def _files():
    sources = [Path(path).read_bytes() for path in (__file__, _CONVERTER, checkpoints.__file__)]
    versions = llama_cpp_source.VERSION, torch.__version__, transformers.__version__
    target = _FOLDER / hashlib.sha256(repr((sources, versions)).encode()).hexdigest()[:16]
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{_FOLDER}.lock"):
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=_FOLDER) as scratch:
                (files := Path(scratch, "files")).mkdir()
                small = [_prepared(name, Path(scratch, name), files) for name in CASES]
                real = [hub_folder(GRANITE_350M), "--vocab-only", "--outfile", files / _GRANITE]
                _convert([*small, real])
                files.rename(target)
    return target


def _prepared(name, folder, files):
    """Copy the case's checkpoint in the form that it is published in. Return the command line."""
    shutil.copytree(_source(name).folder, folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    kind = config["model_type"]
    if kind == "gpt2":
        config["n_ctx"] = config["n_positions"]
    if kind == "phimoe":
        config["architectures"] = ["PhiMoEForCausalLM"]
    if name == "mistral_small":
        config["architectures"] = ["Mistral3ForConditionalGeneration"]
    if kind == "gemma4_unified_text":
        config["moe_intermediate_size"] = None
        config["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
        (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    if kind.startswith("gemma"):
        (folder / "tokenizer.model").write_bytes(_gemma_vocabulary())
    if kind == "gemma3_text":
        config |= {"bos_token_id": 2, "eos_token_id": 1}
        (folder / "tokenizer_config.json").write_text(json.dumps(_GEMMA3_TOKENIZER))
    if kind.startswith("qwen3_5"):
        tensors |= _drafting_block(tensors, config["hidden_size"])
    if config.get("num_kv_shared_layers"):
        for part in "k_proj", "v_proj", "k_norm":
            unused = tensors[f"model.layers.0.self_attn.{part}.weight"].clone()
            tensors[f"model.layers.2.self_attn.{part}.weight"] = unused
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    options = ["--outtype", "f32", *CASES[name].options.split()]
    return [folder, "--outfile", files / f"{name}.gguf", *options]


def _drafting_block(tensors, hidden_size):
    """Return the tensors with which Qwen3.5 drafts a further token. transformers saves none."""
    layer = "model.layers.1."
    block = {
        name.replace(layer, "mtp.layers.0."): tensor.clone()
        for name, tensor in tensors.items()
        if name.startswith(layer)
    }
    norms = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
    block |= {f"mtp.{name}.weight": torch.ones(hidden_size) for name in norms}
    return block | {"mtp.fc.weight": torch.ones(hidden_size, 2 * hidden_size)}


@functools.cache
def _gemma_vocabulary():
    """Return a SentencePiece model with Gemma's special tokens, of which <end_of_turn> is 5."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(inspect.getdoc(json).split()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCAB,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        eos_piece="<eos>",
        bos_piece="<bos>",
        control_symbols=["<start_of_turn>", "<end_of_turn>"],
        minloglevel=2,
    )
    return model.getvalue()
