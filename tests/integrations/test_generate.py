import pytest
import torch
import transformers

import kvext
from examples.ternary_model import Config, Model, generate_without_cache
from tests.checkpoints import THRESHOLD, random_tokens, tiny

LOGITS = torch.tensor([0.4, 0.1, 0.2, 0.2, 0.06, 0.04]).log()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [40, 10, 20, 20, 6, 4]),
        ({"temperature": 0}, [1, 0, 0, 0, 0, 0]),
        ({"temperature": 0.5}, [1600, 100, 400, 400, 36, 16]),
        ({"top_k": 2}, [40, 0, 20, 20, 0, 0]),
        ({"top_k": 99}, [40, 10, 20, 20, 6, 4]),
        ({"top_p": 0.81}, [40, 10, 20, 20, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0, 0, 0]),
        ({"top_k": 4, "top_p": 0.81}, [40, 0, 20, 20, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.6}, [1, 0, 0, 0, 0, 0]),
    ],
)
def test_sample_applies_temperature_then_top_k_then_top_p(each_device, settings, weights):
    logits = LOGITS.repeat(4000, 1).to(each_device)
    tokens = kvext.sample(logits, **settings)
    assert (tokens.shape, tokens.dtype, tokens.device) == ((4000,), torch.long, logits.device)
    shares, expected = tokens.cpu().bincount(minlength=6) / 4000, torch.tensor(weights)
    torch.testing.assert_close(shares, expected / expected.sum(), rtol=0, atol=0.025)
    assert torch.equal(shares > 0, expected > 0)
    assert torch.equal(logits[0].cpu(), LOGITS)


def test_sample_keeps_ties_with_the_best_and_follows_the_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return kvext.sample(torch.tensor([[1, 0, 1]] * 50).bfloat16(), top_k=1).tolist()

    assert set(draw(0)) == {0, 2}
    assert draw(0) == draw(0) != draw(1)


@pytest.fixture
def model():
    model = Model(Config(max_seq_len=24))
    model.lengths = []
    model.register_forward_pre_hook(lambda m, inputs: m.lengths.append(inputs[0].shape[1]))
    return model


PROMPT = torch.tensor([random_tokens(10, seed) for seed in range(3)])


@pytest.mark.parametrize("n_new", [0, 1, 14])
def test_generate_runs_the_prompt_once_then_a_token_at_a_time(each_device, model, n_new):
    tokens = kvext.generate(model.to(each_device), PROMPT, n_new, temperature=0)
    assert model.lengths == [10, *[1] * 13][:n_new]
    assert torch.equal(tokens, generate_without_cache(model.cpu(), PROMPT, n_new))


def test_rows_that_have_ended_repeat_their_stop_id_until_all_have(model):
    expected = generate_without_cache(model, PROMPT, 8)
    stops = [int(expected[row, at]) for row, at in enumerate([11, 14, 12])]
    ends = [next(at for at in range(10, 18) if row[at] in stops) for row in expected]
    assert len(set(ends)) > 1
    for row, end in zip(expected, ends, strict=True):
        row[end:] = row[end]
    model.lengths.clear()
    tokens = kvext.generate(model, PROMPT, 14, temperature=0, eos_token_id=stops)
    assert torch.equal(tokens, expected[:, : max(ends) + 1])
    assert len(model.lengths) == max(ends) - 9


def test_each_modules_mode_is_restored_even_after_an_error(model):
    def fail(module, _inputs):
        raise KeyError(module.training, torch.is_grad_enabled())

    model.train().blocks[0].eval()
    modes = [module.training for module in model.modules()]
    model.head.register_forward_pre_hook(fail)
    with pytest.raises(KeyError, match="False, False"):
        kvext.generate(model, PROMPT, 2)
    assert [module.training for module in model.modules()] == modes


def test_past_the_context_it_raises_or_slides(model):
    with pytest.raises(ValueError, match=r"prompt_len 10 plus max_new_tokens 15 .* max_seq_len 24"):
        kvext.generate(model, PROMPT, 15)
    tokens = kvext.generate(model, PROMPT, 30, temperature=0, context_overflow="slide")
    assert model.lengths == [10, *[1] * 14, 12, *[1] * 12, 12, 1]
    expected = generate_without_cache(model, PROMPT, 15)
    for n_new in 13, 2:
        again = generate_without_cache(model, expected[:, -12:], n_new)
        expected = torch.cat([expected, again[:, 12:]], 1)
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"prompt_tokens": PROMPT[0]}, ValueError, r"prompt_tokens has shape \[10\]"),
        ({"prompt_tokens": PROMPT.float()}, TypeError, "integer token ids"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens is -1"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5"),
        ({"temperature": float("nan")}, ValueError, "temperature is nan"),
        ({"context_overflow": "wrap"}, ValueError, "'wrap', but must be 'error' or 'slide'"),
        ({"model": torch.nn.Identity()}, ValueError, "model.config has no n_layers"),
    ],
)
def test_bad_arguments_are_named_before_the_model_runs(model, changes, error, message):
    with pytest.raises(error, match=message):
        kvext.generate(**{"model": model, "prompt_tokens": PROMPT, "max_new_tokens": 2} | changes)
    assert not model.lengths


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "phi3_narrow"])
def test_generate_takes_a_transformers_model_even_across_the_rope_threshold(name):
    checkpoint, expected = tiny(name), random_tokens(THRESHOLD - 5)
    tokens = kvext.generate(checkpoint.reference, [expected], 16, temperature=0)
    for _ in range(16):
        expected.append(int(checkpoint.logits(expected).argmax()))
    assert tokens.tolist() == [expected]


def test_generate_refuses_a_transformers_model_with_no_head():
    model = transformers.AutoModel.from_config(tiny("llama").reference.config)
    with pytest.raises(ValueError, match="LlamaModel, not a causal model"):
        kvext.generate(model, PROMPT, 1)


def test_an_own_model_may_have_a_transformers_config(model):
    expected = generate_without_cache(model, PROMPT, 3)
    model.config = transformers.PreTrainedConfig(**vars(model.config))
    assert torch.equal(
        kvext.generate(model, PROMPT, 3, temperature=0, eos_token_id={999}), expected
    )


def test_no_new_tokens_returns_even_a_prompt_past_the_context(model):
    assert torch.equal(kvext.generate(model, PROMPT.repeat(1, 3), 0), PROMPT.repeat(1, 3))
