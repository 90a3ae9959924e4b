"""Verify a draft and a throwaway block in one pass, then gather the cache down to what is kept.

The throwaway block stands for whatever else a method runs beside its draft: a second guess, or
the mask tokens from which it drafts. It lies before the draft, so trimming cannot remove it.
"""

import torch
import transformers

import kvext
from kvext.integrations.transformers import KvextCache

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, dtype=torch.float32, attn_implementation="kvext"
)
prompt = tokenizer.encode("The days of the week are Monday, Tuesday,")
throwaway = tokenizer.encode(" January, February, March")
# The draft starts with the prompt's last token, whose logits judge the first guess.
draft = prompt[-1:] + tokenizer.encode(" Wednesday, Thursday, and Christmas")
n_prefix, n_throwaway, n_draft = len(prompt) - 1, len(throwaway), len(draft)

with torch.no_grad():
    cache = KvextCache(model.config)
    model(torch.tensor([prompt[:-1]]), past_key_values=cache)

    # Each block sees the prefix and its own earlier tokens, and takes the positions that follow.
    own = torch.block_diag(*(torch.ones(n, n).tril() for n in (n_throwaway, n_draft)))
    mask = torch.cat([torch.ones(len(own), n_prefix), own], 1).bool()
    positions = n_prefix + torch.cat([torch.arange(n_throwaway), torch.arange(n_draft)])
    logits = model(
        torch.tensor([throwaway + draft]),
        attention_mask=mask[None, None],
        position_ids=positions[None],
        past_key_values=cache,
    ).logits
    chosen = logits[0, n_throwaway:].argmax(1).tolist()
    n_accepted = next((i for i in range(n_draft - 1) if chosen[i] != draft[i + 1]), n_draft - 1)

    first = n_prefix + n_throwaway
    kvext.gather_kv_cache(cache, [*range(n_prefix), *range(first, first + 1 + n_accepted)])

    tokens = prompt + chosen[: n_accepted + 1]
    for _ in range(8):
        logits = model(torch.tensor([tokens[-1:]]), past_key_values=cache).logits
        tokens.append(int(logits[0, -1].argmax()))

plain = model.generate(torch.tensor([prompt]), max_length=len(tokens), do_sample=False)
print(tokenizer.decode(tokens))
print(f"accepted {n_accepted} of {n_draft - 1}; equal tokens:", tokens == plain[0].tolist())
