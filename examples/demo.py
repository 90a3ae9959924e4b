"""Ask a question, rewind to just before it, and ask another. `make demo` runs this."""

import sys
import time

import numpy as np

import kvext as og

NAME = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

print(f"Loading {NAME}")
model = og.Model(NAME)
tokenizer = og.Tokenizer(model)
generator = og.Generator(model, og.GeneratorParams(model))


def append(described: str, tokens: np.ndarray) -> None:
    start = time.perf_counter()
    generator.append_tokens(tokens)
    speed = len(tokens) / (time.perf_counter() - start)
    print(f"\nappend    {described}\n          {len(tokens)} tokens, {speed:.0f} tokens/s")


def generate(limit: int = 80) -> None:
    stream = tokenizer.create_stream()
    print("generate  ", end="")
    start, count = time.perf_counter(), 0
    while count < limit and not generator.is_done():
        generator.generate_next_token()
        count += 1
        piece = stream.decode(generator.get_next_tokens()[0])
        print(piece.replace("\n", "\n          "), end="", flush=True)
    print(f"\n          {count} tokens, {count / (time.perf_counter() - start):.0f} tokens/s")


questions = "Why is the sky blue?", "Give me one tip for learning to cook."
first, second = map(tokenizer.encode_chat, questions)
question_start = next(i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
append("what both prompts start with", first[:question_start])
append(repr(questions[0]), first[question_start:])
generate()

held = model.cache_stats().used_bytes
generator.rewind_to(question_start)
freed = held - model.cache_stats().used_bytes
print(f"\nrewind    to {question_start} tokens, freeing {freed >> 10} KiB")
append(repr(questions[1]), second[question_start:])
generate()
