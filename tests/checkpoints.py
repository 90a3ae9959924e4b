"""Small random checkpoints and real ones, each with its oracle: a cache-free transformers pass."""

import atexit
import functools
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

import kvext
from benchmarks import peer

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
hub_folder = functools.cache(peer.hub_folder)
TOLERANCE = 2e-3  # on logits, with dtype="float32"
VOCAB, BOS, EOS, PAD = 131, 1, 2, 0

_FOLDER = Path(tempfile.mkdtemp(prefix="kvext-tests-"))
atexit.register(shutil.rmtree, _FOLDER, ignore_errors=True)

_SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": PAD,
}

# By name: the model type, and its config beyond the small default.
RECIPES = {
    "llama": ("llama", {}),
    "llama_tied": ("llama", {"hidden_size": 192, "tie_word_embeddings": True}),
    "llama_biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama3": (
        "llama",
        {
            "head_dim": 128,
            "num_attention_heads": 4,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "mistral": ("mistral", {"head_dim": 128, "num_attention_heads": 4, "sliding_window": 21}),
    "mistral_unwindowed": ("mistral", {"sliding_window": None}),
}


@dataclass
class Checkpoint:
    folder: Path
    reference: torch.nn.Module

    def load(self, device="cpu", dtype="float32"):
        return kvext.Model(self.folder, device=device, dtype=dtype)

    @torch.no_grad()
    def all_logits(self, tokens):
        ids = torch.tensor(np.asarray(tokens, np.int64))[None]
        return self.reference(ids, use_cache=False).logits[0].numpy()

    def logits(self, tokens):
        return self.all_logits(tokens)[-1]

    def assert_exact(self, generator):
        assert_close(generator.get_logits()[0, 0], self.logits(generator.get_sequence(0)))

    def edited(self, folder, drop=(), **changes):
        """A copy in `folder`, with those changes to config.json."""
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | changes
        kept = {key: value for key, value in config.items() if key not in drop}
        (folder / "config.json").write_text(json.dumps(kept))
        return Checkpoint(folder, self.reference)


def assert_close(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, equal_nan=False)


def mean_kl(expected, actual):
    p, q = (torch.as_tensor(np.asarray(x)).double().log_softmax(-1) for x in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


@torch.no_grad()
def randomise(module, dtype=torch.float32):
    """Large enough that attention is sharp, so that a wrong position moves the logits."""
    random = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if parameter.ndim > 1:
            value = noise * 1.5 / parameter.shape[-1] ** 0.5
        else:
            value = noise * 0.2 + name.endswith("weight")
        parameter.copy_(value.to(dtype))


@functools.cache
def tiny(name, dtype=torch.float32, shard_size="1GB"):
    model_type, changes = RECIPES[name]
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(_SMALL | changes))
    )
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomise(reference, dtype)
    folder = Path(tempfile.mkdtemp(dir=_FOLDER))
    weights = reference.state_dict()
    stored = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    stored.load_state_dict(weights)
    stored.save_pretrained(folder, max_shard_size=shard_size)
    return Checkpoint(folder, reference)


@functools.cache
def real(repository):
    folder = hub_folder(repository)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return Checkpoint(folder, reference.eval())


def new_generator(model, tokens=None, **options):
    params = kvext.GeneratorParams(model)
    params.set_search_options(**options)
    generator = kvext.Generator(model, params)
    if tokens is not None:
        generator.append_tokens(tokens)
    return generator


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, count).tolist()


def generate(generator, count):
    for _ in range(count):
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def finish(generator):
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()
