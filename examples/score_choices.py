"""Answer a multiple-choice question by the log-probability of each choice."""

import kvext as og

model = og.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
tokenizer = og.Tokenizer(model)
generator = og.Generator(model, og.GeneratorParams(model))
generator.append_tokens(tokenizer.encode("Question: What do bees make?\nAnswer: Bees make"))

choices = [" glass bottles.", " honey and wax.", " milk and cheese.", " paper and ink."]
scores = {choice: generator.score(tokenizer.encode(choice)).sum() for choice in choices}
for choice, score in scores.items():
    print(f"{score:7.2f} {choice}")
print("answer:" + max(scores, key=scores.get))
