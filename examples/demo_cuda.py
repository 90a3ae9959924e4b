"""Answer, rewind and answer again on CUDA, and check both against transformers.

`make demo-cuda` runs this: on a GPU if there is one, and otherwise on the tests' pretend device.
"""

import torch
import transformers

import kvext as og

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_NEW = 5
MOST_KL = 0.01  # the model's activations are bfloat16, and the reference's float32

model = og.Model(NAME, device="cuda")
tokenizer = og.Tokenizer(model)
generator = og.Generator(model, og.GeneratorParams(model))
reference = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
print(f"device    {model.device_type}: {torch.cuda.get_device_name()}")


@torch.no_grad()
def answer(question: str) -> bool:
    generator.append_tokens(tokenizer.encode(question))
    start, logits = generator.token_count(), []
    for _ in range(N_NEW):
        logits.append(torch.from_numpy(generator.get_logits()[0, 0]))
        generator.generate_next_token()
    tokens = generator.get_sequence(0).tolist()
    print(f"generate  {tokenizer.decode(tokens[:start])} | {tokenizer.decode(tokens[start:])!r}")

    expected = reference(torch.tensor([tokens[:-1]]), use_cache=False).logits[0, start - 1 :]
    p, q = expected.log_softmax(1), torch.stack(logits).log_softmax(1)
    kl, is_equal = (p.exp() * (p - q)).sum(1).mean(), expected.argmax(1).tolist() == tokens[start:]
    print(f"          transformers' tokens: {is_equal}; mean KL from it: {kl:.1e}")
    return is_equal and bool(kl < MOST_KL)


generator.append_tokens(tokenizer.encode("The capital of"))
mark = generator.token_count()
first = answer(" France is")
generator.rewind_to(mark)
print(f"rewind    to {mark} tokens")
if not (answer(" Italy is") and first):
    raise SystemExit("kvext and transformers disagree")
