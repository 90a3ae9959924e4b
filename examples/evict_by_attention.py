"""Evict most of a prompt's K/V, and keep the tokens that its end attends to, as SnapKV does.

SnapKV lets each head keep its own tokens. A row has one set of tokens, so here all heads vote.
"""

import numpy as np
import torch

import kvext as og

BUDGET = 96  # tokens that are kept
WINDOW = 16  # the last tokens, which vote and are always kept
POOLING = 7  # A token's vote spreads over this many, so that whole phrases survive.

model = og.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = og.Tokenizer(model)
filler = "The grass is green. The sky is blue. The sun is warm. The road is long. " * 10
question = "What is the name of the captain's parrot?"
text = f"{filler}The name of the captain's parrot is Admiral Biscuit. {filler}\n\n{question}"
prompt = [*tokenizer.encode_chat(text), *tokenizer.encode("The name of the captain's parrot")]
answer = tokenizer.encode(" is Admiral Biscuit.")


def started() -> og.Generator:
    generator = og.Generator(model, og.GeneratorParams(model))
    generator.append_tokens(prompt)
    return generator


def most_attended(generator: og.Generator) -> np.ndarray:
    weights = generator.get_attention(WINDOW)  # [layers, heads, tokens]
    votes = torch.from_numpy(weights[..., :-WINDOW]).amax((0, 1))  # One head's need is enough.
    pooled = torch.max_pool1d(votes[None], POOLING, stride=1, padding=POOLING // 2)[0]
    chosen = np.sort(pooled.topk(BUDGET - WINDOW).indices.numpy())
    return np.r_[chosen, len(prompt) - WINDOW : len(prompt)]


def predictions(generator: og.Generator) -> torch.Tensor:
    """Return the log-probabilities that follow each token of the answer, and free the pages."""
    with generator:
        generator.append_tokens(answer)
        return torch.from_numpy(generator.get_output("logits")[0]).log_softmax(1)


full = predictions(started())
policies = {
    "by attention": most_attended,
    "the latest": lambda _: np.arange(len(prompt) - BUDGET, len(prompt)),
}
divergences = {}
for name, policy in policies.items():
    generator = started()  # The prompt's pages are reused, not computed again.
    before = model.cache_stats().used_bytes
    generator.compact(policy(generator))
    saved = before - model.cache_stats().used_bytes
    divergences[name] = float((full.exp() * (full - predictions(generator))).sum(1).mean())
    print(
        f"{name:>12}: {BUDGET} of {len(prompt)} tokens kept, {saved:,} of {before:,} bytes saved, "
        f"KL divergence {divergences[name]:.3f}"
    )
print("attention diverges less:", divergences["by attention"] < divergences["the latest"])
