import pytest
import torch

import kvext
from tests.checkpoints import (
    NO_EOS,
    PAGE_BYTES,
    assert_close,
    generate,
    new_generator,
    random_tokens,
    tiny,
)
from tests.checkpoints import THRESHOLD as T


@torch.no_grad()
def masked(checkpoint, tokens, kept, more):
    """The tokens that come after a compaction see only the kept ones."""
    tokens = tokens[: kept[-1] + 1]
    mask = torch.ones(2 * [len(tokens + more)], dtype=torch.bool).tril()
    mask[len(tokens) :, sorted(set(range(len(tokens))) - set(kept))] = False
    ids = torch.tensor([tokens + more])
    return checkpoint.reference(ids, attention_mask=mask[None, None]).logits[0, -1].numpy()


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3_narrow"])
@pytest.mark.parametrize(
    "kept",
    [[*range(4), *range(70, 100)], list(range(1, 100, 3)), [99]],
    ids=["ends", "3rd", "last"],
)
def test_kept_tokens_hold_their_positions_and_kv(name, kept, each_device):
    checkpoint, tokens = tiny(name), random_tokens(100)
    model = checkpoint.load(each_device)
    generator = new_generator(model, tokens, **NO_EOS)
    page_bytes = model.cache_stats().used_bytes // 7
    generator.compact(kept)
    stats = model.cache_stats()
    assert (stats.computed_tokens, stats.used_bytes) == (100, -(-len(kept) // 16) * page_bytes)
    assert generator.get_sequence(0).tolist() == [tokens[index] for index in kept]
    generator.append_tokens([5, 6])
    more = generate(generator, 3)[len(kept) :]
    assert_close(generator.get_logits()[0, 0], masked(checkpoint, tokens, kept, more))


def test_forks_are_unaffected(checkpoint, model):
    parent = new_generator(model, tokens := random_tokens(60))
    child, kept = parent.fork(), [0, *range(20, 60)]
    child.compact(kept)
    for generator in parent, child:
        generator.append_tokens([5])
    checkpoint.assert_exact(parent)
    assert_close(child.get_logits()[0, 0], masked(checkpoint, tokens, kept, [5]))


def test_across_the_threshold_kept_tokens_run_alone_at_their_positions(checkpoint, model):
    generator, kept = new_generator(model, random_tokens(T)), [0, 1, *range(20, T)]
    generator.compact(kept)
    generator.append_tokens([5])
    with torch.no_grad():
        ids, positions = torch.tensor(generator.get_sequence(0))[None], torch.tensor([[*kept, T]])
        output = checkpoint.reference(ids, torch.ones_like(ids), position_ids=positions)
    assert_close(generator.get_logits()[0, 0], output.logits[0, -1].numpy())


def test_compacting_is_a_way_out_of_a_full_pool(checkpoint):
    model = checkpoint.load(max_cache_bytes=4 * PAGE_BYTES)
    generator = new_generator(model, random_tokens(64), **NO_EOS)
    with pytest.raises(kvext.CacheFullError):
        generate(generator, 2)
    generator.compact([0, *range(40, 65)])
    assert len(generate(generator, 20)) == 46


def test_positions_can_run_out_before_max_length(tmp_path):
    model = tiny("llama").edited(tmp_path, max_position_embeddings=30).load()
    generator = new_generator(model, random_tokens(29), **NO_EOS)
    generator.compact([0, 28])
    with pytest.raises(ValueError, match="keep their positions, and the model has 30"):
        generator.append_tokens([5, 6])
    generate(generator, 1)
    assert generator.stop_reason() == "length"


@pytest.mark.parametrize(
    ("name", "kept", "error", "message"),
    [
        ("llama", [3, 2], ValueError, r"keep_index\[1\] is 2, but indices must ascend"),
        ("llama", [2, 2], ValueError, "must ascend"),
        ("llama", [0, 10], ValueError, "is 10, .* the length, which is 10"),
        ("llama", [-1], ValueError, "is -1"),
        ("llama", [True, False], TypeError, "not bool"),
        ("mistral", [0], ValueError, "has a window of 21"),
    ],
)
def test_a_bad_compaction_is_named_and_changes_nothing(name, kept, error, message):
    generator = new_generator(tiny(name).load(), random_tokens(10))
    with pytest.raises(error, match=message):
        generator.compact(kept)
    assert generator.token_count() == 10
    tiny(name).assert_exact(generator)
