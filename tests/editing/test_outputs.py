"""`get_output` after a short append takes the states that the append has computed."""

import numpy as np
import pytest
import torch

import kvext
from tests.adapters import tiny_adapter
from tests.checkpoints import PAD, assert_close, new_generator, random_tokens, tiny
from tests.checkpoints import THRESHOLD as T


def free_output(model, generator, name="logits"):
    before = model.cache_stats().computed_tokens
    output = generator.get_output(name)
    assert model.cache_stats().computed_tokens == before
    return output


@pytest.mark.parametrize("name", ["phi3_narrow", "gemma2", "qwen3_5"])
def test_a_short_append_does_not_run_again(name, each_device):
    checkpoint = tiny(name)
    model = checkpoint.load(each_device)
    generator = new_generator(model, random_tokens(T - 5))
    for count, chunk_size in (1, 0), (9, 0), (32, 0), (7, 3):  # The second crosses the threshold.
        generator.set_search_options(chunk_size=chunk_size)
        generator.append_tokens(random_tokens(count, seed=count))
        expected = checkpoint.all_logits(generator.get_sequence(0))[-count:]
        assert_close(free_output(model, generator)[0], expected)
    generator.generate_next_token()  # This runs no pass, so the append is still the last one.
    assert_close(free_output(model, generator.fork())[0], expected)


def test_hidden_states_are_kept_too_and_each_read_is_a_copy():
    checkpoint = tiny("llama")
    model = checkpoint.load()
    generator = new_generator(model, random_tokens(6))
    new_generator(model, random_tokens(6, seed=1))  # It overwrites the same buffers.
    with torch.no_grad():
        expected = checkpoint.reference.model(torch.tensor([random_tokens(6)])).last_hidden_state
    free_output(model, generator, "hidden_states")[:] = 0
    assert_close(free_output(model, generator, "hidden_states"), expected.numpy())


def test_padded_rows_samples_and_joint_appends_keep_their_own():
    checkpoint = tiny("llama")
    model = checkpoint.load()
    batch = new_generator(model, batch_size=2)
    samples = new_generator(model, do_sample=True, num_return_sequences=2)
    later = new_generator(model, [5])
    long = new_generator(model)
    tokens = [[[8, 9, 10], [PAD, 11, 12]], [5, 6, 7], [6, 7], random_tokens(60)]
    model.append_tokens([batch, samples, later, long], tokens)
    padded = np.pad(checkpoint.all_logits([11, 12]), [(1, 0), (0, 0)])
    assert_close(free_output(model, batch), [checkpoint.all_logits([8, 9, 10]), padded])
    assert_close(free_output(model, samples), [checkpoint.all_logits([5, 6, 7])] * 2)
    assert_close(free_output(model, later)[0], checkpoint.all_logits([5, 6, 7])[1:])
    assert_close(long.get_output("logits")[0], checkpoint.all_logits(random_tokens(60)))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_the_states_follow_the_adapter(each_device):
    adapter = tiny_adapter("llama", ("q_proj", "lm_head"))
    model = tiny("llama").load(each_device)
    adapters = kvext.Adapters(model)
    adapters.load(adapter.folder, "a")
    generator = new_generator(model, [5, 6, 7])
    generator.set_active_adapter(adapters, "a")
    assert_close(generator.get_output("logits")[0], adapter.all_logits([5, 6, 7]))
    generator.append_tokens([8, 9])
    assert_close(free_output(model, generator)[0], adapter.all_logits([5, 6, 7, 8, 9])[3:])


def test_states_are_not_taken_from_an_earlier_pass_or_from_part_of_an_append():
    checkpoint = tiny("llama")
    model = checkpoint.load()
    tokens = random_tokens(20)
    generator = new_generator(model, tokens)
    reusing = new_generator(model, tokens)  # It runs only the tokens after the first page.
    assert_close(reusing.get_output("logits")[0], checkpoint.all_logits(tokens))
    generator.append_tokens([5])
    generator.rewind_to(20)
    assert_close(generator.get_output("logits")[0, 0], checkpoint.logits(tokens))
    generator.generate_next_token()
    assert_close(generator.get_logits(), generator.get_output("logits"))
