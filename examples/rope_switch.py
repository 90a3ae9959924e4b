"""Cross Phi-3's rope threshold both ways, and compare each state with a fresh forward pass.

The model is a small random Phi-3, so nothing is downloaded. The fresh pass needs transformers.
"""

import tempfile

import torch
import transformers

import kvext as og

THRESHOLD = 4096

torch.manual_seed(0)
config = transformers.Phi3Config(
    hidden_size=192,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.1,
    max_position_embeddings=131072,
    original_max_position_embeddings=THRESHOLD,
    rope_parameters={
        "rope_type": "longrope",
        "short_factor": [1.0] * 48,
        "long_factor": [8.0] * 48,
    },
)
reference = transformers.Phi3ForCausalLM(config).eval()
with tempfile.TemporaryDirectory() as folder:
    reference.save_pretrained(folder)
    model = og.Model(folder, dtype="float32")
generator = og.Generator(model, og.GeneratorParams(model))


@torch.no_grad()
def report(action: str) -> None:
    tokens = torch.tensor(generator.get_sequence(0))[None]
    fresh = reference(tokens, use_cache=False, logits_to_keep=1).logits.numpy()
    error = abs(generator.get_logits() - fresh).max()
    regime = "long" if generator.token_count() > THRESHOLD else "short"
    print(
        f"{action:9} {generator.token_count()} tokens, {regime:5}  error {error:.1e}  "
        f"computed so far {model.cache_stats().computed_tokens}"
    )


generator.append_tokens(torch.randint(32000, [THRESHOLD - 1]))
report("append")
for _ in range(3):
    generator.generate_next_token()
    report("generate")
generator.rewind_to(THRESHOLD - 10)
report("rewind")
generator.append_tokens(range(20))
report("append")
