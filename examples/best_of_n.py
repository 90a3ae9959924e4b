"""Sample eight answers from one prefill, and keep the one that the model itself rates highest."""

import kvext as og

N = 8
model = og.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = og.Tokenizer(model)
prompt = tokenizer.encode_chat("In one sentence, why do we have seasons?")

params = og.GeneratorParams(model)
params.set_search_options(
    do_sample=True, random_seed=0, num_return_sequences=N, max_length=len(prompt) + 40
)
generator = og.Generator(model, params)
generator.append_tokens(prompt)
judge = generator.fork()  # stays at the end of the prompt
print(f"{model.cache_stats().computed_tokens} tokens computed for {N} prompts of {len(prompt)}")
while not generator.is_done():
    generator.generate_next_token()

stops = {tokenizer.pad_token_id, *tokenizer.eos_token_ids}
answers = [
    [t for t in generator.get_sequence(i)[len(prompt) :] if t not in stops] for i in range(N)
]
ratings = [(judge.score(answer, row=0).mean(), tokenizer.decode(answer)) for answer in answers]
for rating, text in sorted(ratings):
    print(f"{rating:6.2f}  {text!r}")
print("best:", max(ratings)[1])
