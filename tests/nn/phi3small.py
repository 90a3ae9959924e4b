"""Phi-3-small, which transformers does not ship: a random checkpoint, and a plain float64 pass."""

import functools
import json
import math
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.checkpoints import EOS, THRESHOLD, VOCAB, Checkpoint, longrope, new_folder

CONFIG = {
    "model_type": "phi3small",
    "vocab_size": VOCAB,
    "hidden_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "ff_intermediate_size": 40,
    "hidden_act": "gegelu",
    "gegelu_limit": 2.0,
    "layer_norm_epsilon": 1e-5,
    "attention_bias": False,
    "max_position_embeddings": 131072,
    "rope_embedding_base": 1000000,
    "rope_position_scale": 1.0,
    "rope_scaling": longrope(64, "su", original_max_position_embeddings=THRESHOLD),
    "mup_use_scaling": True,
    "mup_attn_multiplier": 4.0,
    "mup_embedding_multiplier": 10.0,
    "mup_width_multiplier": 8.0,
    "dense_attention_every_n_layers": 2,
    "blocksparse_block_size": 4,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 3,
    "blocksparse_homo_head_pattern": False,
    "eos_token_id": EOS,
}


def _rotation(c, length, head_dim):
    frequencies = c.rope_embedding_base ** -(torch.arange(0, head_dim, 2).double() / head_dim)
    positions, magnitude = torch.arange(length).double(), 1.0
    if (scaling := c.rope_scaling) is None:
        positions *= c.rope_position_scale
    else:
        threshold = scaling["original_max_position_embeddings"]
        regime = "long" if length > threshold else "short"
        frequencies /= torch.tensor(scaling[f"{regime}_factor"])
        if regime == "long":
            magnitude = math.sqrt(1 + math.log(c.max_position_embeddings / threshold, threshold))
        magnitude = scaling.get(f"{regime}_mscale") or magnitude
    return magnitude * torch.exp(1j * positions[:, None] * frequencies)


def _attention(c, qkv, layer):
    length, head_dim = len(qkv), c.hidden_size // c.num_attention_heads
    group = c.num_attention_heads // c.num_key_value_heads
    qkv = qkv.view(length, c.num_key_value_heads, group + 2, head_dim)
    rotation = _rotation(c, length, head_dim)
    at = torch.arange(length)
    scale = c.mup_attn_multiplier / head_dim if c.mup_use_scaling else head_dim**-0.5
    block = at // c.blocksparse_block_size
    stride = c.blocksparse_vert_stride
    step = 0 if c.blocksparse_homo_head_pattern else max(1, stride // c.num_attention_heads)

    def rotated(x):
        rotated = torch.complex(*x.chunk(2, 1)) * rotation
        return torch.cat([rotated.real, rotated.imag], 1)

    heads = []
    for head in range(c.num_attention_heads):
        shared = qkv[:, head // group]
        seen = at <= at[:, None]
        if (layer + 1) % c.dense_attention_every_n_layers:
            local = block[:, None] - block < c.blocksparse_num_local_blocks
            seen &= local | ((block + head * step + 1) % stride == 0)
        scores = rotated(shared[:, head % group]) @ rotated(shared[:, -2]).T * scale
        heads.append(scores.masked_fill_(~seen, -torch.inf).softmax(1) @ shared[:, -1])
    return torch.cat(heads, 1)


def forward(c, weights, ids, use_cache):
    def parts(name):
        return weights[f"model.{name}.weight"].double(), weights[f"model.{name}.bias"].double()

    def norm(x, name):
        return functional.layer_norm(x, [c.hidden_size], *parts(name), c.layer_norm_epsilon)

    def linear(x, name):
        return functional.linear(x, *parts(name))

    table = weights["model.embed_tokens.weight"].double()
    x = table[ids[0]] * c.mup_embedding_multiplier
    for layer in range(c.num_hidden_layers):
        at = f"layers.{layer}."
        qkv = linear(norm(x, at + "input_layernorm"), at + "self_attn.query_key_value")
        x = x + linear(_attention(c, qkv, layer), at + "self_attn.dense")
        up = linear(norm(x, at + "post_attention_layernorm"), at + "mlp.up_proj")
        a = up[:, 0::2].clamp(max=c.gegelu_limit)
        b = up[:, 1::2].clamp(-c.gegelu_limit, c.gegelu_limit)
        x = x + linear(a * torch.sigmoid(1.702 * a) * (b + 1), at + "mlp.down_proj")
    logits = norm(x, "final_layernorm") @ table.T / c.mup_width_multiplier
    return SimpleNamespace(logits=logits[None])


def checkpoint(**changes):
    c = SimpleNamespace(**CONFIG | changes)
    hidden, random = c.hidden_size, torch.Generator().manual_seed(0)
    qkv = hidden + 2 * c.num_key_value_heads * hidden // c.num_attention_heads
    shapes = {"final_layernorm": [hidden]}
    for layer in range(c.num_hidden_layers):
        for name, shape in {
            "input_layernorm": [hidden],
            "post_attention_layernorm": [hidden],
            "self_attn.query_key_value": [qkv, hidden],
            "self_attn.dense": [hidden, hidden],
            "mlp.up_proj": [2 * c.ff_intermediate_size, hidden],
            "mlp.down_proj": [hidden, c.ff_intermediate_size],
        }.items():
            shapes[f"layers.{layer}.{name}"] = shape
    weights = {
        "model.embed_tokens.weight": torch.randn(c.vocab_size, hidden, generator=random) * 0.2,
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(3),
    }
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=random)
        weights[f"model.{name}.weight"] = (
            noise * 2 / shape[1] ** 0.5 if shape[1:] else 1 + noise / 5
        )
        weights[f"model.{name}.bias"] = torch.randn(shape[0], generator=random) / 5
    folder = new_folder()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(vars(c)))
    return Checkpoint(folder, functools.partial(forward, c, weights))
