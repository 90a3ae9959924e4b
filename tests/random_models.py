"""Checkpoints of real models' shapes, with random weights, written a shard at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "build" / "random"
SHARD_BYTES = 2 << 30

PHI3_MINI = {
    "model_type": "phi3",
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [8.0] * 48},
}
LLAMA3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 5e5,
}
# This has 12 of Qwen3-30B-A3B's 48 layers, because all of them would take 61 GB of disk.
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 1e6,
}
# Four of Phi-3-mini's layers, in the form that every peer's converter takes.
PHI3_MINI_AS_LLAMA = {key: PHI3_MINI[key] for key in LLAMA3_8B if key in PHI3_MINI} | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 4,
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}


def head_dim(config: dict[str, Any]) -> int:
    size: int = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return size


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    q = head_dim(config) * config["num_attention_heads"]
    kv = head_dim(config) * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.o_proj": (hidden, q),
        "post_attention_layernorm": (hidden,),
    }
    mlps = ["mlp"]
    if config["model_type"] == "qwen3_moe":
        layer |= {f"self_attn.{x}_norm": (head_dim(config),) for x in "qk"}
        layer["mlp.gate"] = config["num_experts"], hidden
        mlps = [f"mlp.experts.{expert}" for expert in range(config["num_experts"])]
        mlp = config["moe_intermediate_size"]
    layer |= {f"{name}.down_proj": (hidden, mlp) for name in mlps}
    if config["model_type"] == "phi3":
        layer["self_attn.qkv_proj"] = q + 2 * kv, hidden
        layer["mlp.gate_up_proj"] = 2 * mlp, hidden
    else:
        layer |= {f"self_attn.{x}_proj": (q if x == "q" else kv, hidden) for x in "qkv"}
        layer |= {f"{name}.{x}_proj": (mlp, hidden) for name in mlps for x in ("gate", "up")}
    tables = ["model.embed_tokens"] + ["lm_head"] * (not config.get("tie_word_embeddings"))
    shapes = dict.fromkeys(tables, (config["vocab_size"], hidden))
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes | {"model.norm": (hidden,)}


def write(name: str, config: dict[str, Any], device: str = "cpu") -> Path:
    """A sharded bfloat16 checkpoint, drawn on `device`. One that is already there is kept."""
    folder, text = FOLDER / name, json.dumps(config)
    if (folder / "config.json").exists() and (folder / "config.json").read_text() == text:
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    shapes, shard, index = _shapes(config), {}, {}
    for count, (tensor, shape) in enumerate(shapes.items(), 1):
        weight = torch.ones(shape, dtype=torch.bfloat16, device=device)
        if len(shape) > 1:
            bound = (3 / shape[1]) ** 0.5
            weight.uniform_(-bound, bound)
        shard[f"{tensor}.weight"] = weight.cpu()
        if count == len(shapes) or sum(t.nbytes for t in shard.values()) >= SHARD_BYTES:
            file = f"model-{len(set(index.values()))}.safetensors"
            save_file(shard, folder / file)
            shard, index = {}, index | dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": index})
    )
    (folder / "config.json").write_text(text)
    return folder
