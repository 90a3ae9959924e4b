"""Copy a text with and without n-gram speculation: the same tokens, in fewer steps."""

import time

import kvext as og

TEXT = (
    "The ferry leaves the north pier at seven, calls at both of the outer islands, and is back by "
    "noon unless the wind has turned. Bicycles travel free, but dogs need a ticket of their own."
)
model = og.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = og.Tokenizer(model)

texts = []
for ngram_size in 0, 3:
    params = og.GeneratorParams(model)
    params.set_speculative_options(ngram_size=ngram_size)  # or draft_model=a_smaller_model
    generator = og.Generator(model, params)
    generator.append_tokens(tokenizer.encode(f"Notice: {TEXT}\nCopy: {TEXT}\nCopy:"))
    start = time.perf_counter()
    texts.append("".join(generator.stream(40)))
    print(f"ngram_size={ngram_size}: {time.perf_counter() - start:.2f} s {texts[-1]!r}")
print("equal text:", texts[0] == texts[1])
