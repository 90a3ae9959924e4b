"""On CUDA, answer 32 prompts at once; then answer, rewind and answer again with one generator.

It does both at default precision, compared with transformers, and at int4, compared with the CPU.
`make demo-cuda` runs this: on a GPU if there is one, and otherwise on the tests' pretend device.
"""

from collections.abc import Callable
from unittest import mock

import torch
import transformers

import kvext as og
from kvext.ops.cuda import CudaBackend

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.cuda.get_device_name()
N_NEW = 3 if DEVICE == "pretend device" else 24  # The pretend device takes seconds for a step.
# On CUDA this model's activations are bfloat16, and each reference's are float32.
MOST_KL = 0.01
COUNTRIES = (
    "France Italy Spain Germany Japan China India Egypt Canada Mexico Brazil Peru Chile Cuba Kenya "
    "Ghana Norway Sweden Poland Greece Turkey Iran Iraq Russia Ireland Austria Portugal Denmark "
    "Finland Hungary Thailand Vietnam"
)

# Given some tokens, it returns the log-probabilities that follow each of them.
Reference = Callable[[list[int]], torch.Tensor]


def of_transformers() -> Reference:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(1)


def of_the_cpu() -> Reference:
    model = og.Model(NAME, device="cpu", quantize="int4")

    def reference(tokens: list[int]) -> torch.Tensor:
        with og.Generator(model, og.GeneratorParams(model)) as generator:
            generator.append_tokens(tokens)
            return torch.from_numpy(generator.get_output("logits")[0]).log_softmax(1)

    return reference


def agrees(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Compare log-probabilities, with a row for each generated token."""
    kl = (expected.exp() * (expected - found)).sum(1).mean()
    n_equal = (found.argmax(1) == expected.argmax(1)).sum()
    print(f"          {n_equal} of {len(found)} tokens are the reference's; mean KL {kl:.1e}")
    return bool(kl < MOST_KL)


def with_the_rest(best: torch.Tensor) -> torch.Tensor:
    """Add a column to the log-probabilities of some tokens, for all the others together."""
    rest = (1 - best.exp().sum(1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([best, rest.log()], 1)


def answer_many(model: og.Model, reference: Reference) -> bool:
    tokenizer = og.Tokenizer(model)
    prompts = [tokenizer.encode(f"In {country},").tolist() for country in COUNTRIES.split()]
    replay = CudaBackend.replay  # This is not public. It is watched only to count the steps.
    with mock.patch.object(CudaBackend, "replay", autospec=True, side_effect=replay) as replays:
        results = list(model.generate_many(prompts, N_NEW, min_length=99, logprobs=20))
    example = f"{tokenizer.decode(prompts[0])} | {results[0].text!r}"
    print(f"many      {len(results)} prompts, such as {example}")
    # The first token comes from the prompts' own step, and each later one from a decode step.
    print(f"          {replays.call_count} of {N_NEW - 1} decode steps were replayed")

    found, expected = [], []
    for prompt, result in zip(prompts, results, strict=True):
        rows = reference(prompt + result.tokens[:-1])[len(prompt) - 1 :]
        for row, best in zip(rows, result.top_logprobs, strict=True):
            found.append(torch.tensor(list(best.values())))
            expected.append(row[list(best)])
    is_right = agrees(with_the_rest(torch.stack(found)), with_the_rest(torch.stack(expected)))
    return is_right and replays.call_count == N_NEW - 1


def answer_twice(model: og.Model, reference: Reference) -> bool:
    tokenizer, generator = og.Tokenizer(model), og.Generator(model, og.GeneratorParams(model))

    def answer(question: str) -> bool:
        generator.append_tokens(tokenizer.encode(question))
        start, logits = generator.token_count(), []
        while len(logits) < N_NEW and not generator.is_done():
            logits.append(torch.from_numpy(generator.get_logits()[0, 0]))
            generator.generate_next_token()
        tokens = generator.get_sequence(0).tolist()
        prompt, reply = tokenizer.decode(tokens[:start]), tokenizer.decode(tokens[start:])
        print(f"generate  {prompt} | {reply!r}")
        expected = reference(tokens)[start - 1 :][: len(logits)]
        return agrees(torch.stack(logits).log_softmax(1), expected)

    generator.append_tokens(tokenizer.encode("The capital of"))
    question_start = generator.token_count()
    first = answer(" France is")
    generator.rewind_to(question_start)
    print(f"rewind    to {question_start} tokens")
    return answer(" Italy is") and first


print(f"device    CUDA: {DEVICE}")
for title, quantize, make_reference in [
    ("default precision, beside transformers", None, of_transformers),
    ("int4, beside kvext on the CPU", "int4", of_the_cpu),
]:
    print(f"\n{title}")
    on_cuda, reference = og.Model(NAME, device="cuda", quantize=quantize), make_reference()
    with torch.no_grad():
        verdicts = [answer_many(on_cuda, reference), answer_twice(on_cuda, reference)]
    if not all(verdicts):
        raise SystemExit(f"kvext on CUDA has failed at {title}")
