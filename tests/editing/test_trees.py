"""Trees of drafts: their logits against transformers', and how many tokens they compute."""

import contextlib
from functools import partial

import numpy as np
import pytest

import kvext
from kvext.runtime.runtime import Runtime
from kvext.runtime.storage import PageStorage
from tests.adapters import tiny_adapter
from tests.checkpoints import (
    NO_EOS,
    PAD,
    PAGE_BYTES,
    VOCAB,
    assert_close,
    generate,
    mean_kl,
    new_generator,
    random_tokens,
    tiny,
    variant,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing import images
from tests.editing.faults import ERRORS, assert_pool_is_sound, fails, stages
from tests.editing.oracle import OracleRow
from tests.editing.trees import path_to, random_tree
from tests.nn import phi3small

PROMPT = random_tokens(21)
# Three branches: 10 11 12, 20 21 22 23 and 20 31 32. They are given level by level.
TOKENS = [10, 20, 11, 21, 31, 12, 22, 32, 23]
PARENTS = [-1, -1, 0, 1, 1, 2, 3, 4, 6]


@contextlib.contextmanager
def computes(model, n_tokens):
    before = model.cache_stats().computed_tokens
    yield
    assert model.cache_stats().computed_tokens - before == n_tokens


def expected(logits_of, prompt, tokens=TOKENS, parents=PARENTS, nodes=None):
    nodes = range(len(tokens)) if nodes is None else nodes
    return [logits_of(prompt + path_to(node, tokens, parents)) for node in nodes]


def with_tree(model, prompt=PROMPT, **options):
    generator = new_generator(model, prompt, **options, **NO_EOS)
    generator.get_tree_logits(TOKENS, PARENTS)
    return generator


def check_tree_and_gather(checkpoint, model, generator, tokens, parents):
    """Verify a tree, take its deepest branch, and then read the gathered K/V with a new token."""
    prompt = generator.get_sequence(0).tolist()
    with computes(model, len(tokens)):
        logits = generator.get_tree_logits(tokens, parents)
    assert (logits.shape, logits.dtype) == ((len(tokens), VOCAB), np.float32)
    nodes = range(len(tokens))[:: -max(len(tokens) // 9, 1)]
    assert_close(logits[nodes], expected(checkpoint.logits, prompt, tokens, parents, nodes))
    with computes(model, 0):
        generator.append_tokens(max((path_to(i, tokens, parents) for i in nodes), key=len))
        checkpoint.assert_exact(generator)
    with computes(model, 1):
        generator.append_tokens([2])
        checkpoint.assert_exact(generator)
    assert_pool_is_sound(model)


# Between them: learned positions, windows, sinks, capped scores, shared K/V and scaled queries.
@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "gemma2", "gemma4", "ministral3"])
@pytest.mark.parametrize("size", [14, 70])
def test_each_node_is_computed_once_and_a_branch_never_again(name, size, each_device):
    model = tiny(name).load(each_device)
    model.core.runtime.rows.geometry.margin = 0
    generator = new_generator(model, random_tokens(45))
    check_tree_and_gather(tiny(name), model, generator, *random_tree(size))


@pytest.mark.parametrize("chunk_size", [0, 19])
def test_the_largest_tree_takes_one_pass_unless_chunks_are_small(
    each_device, chunk_size, monkeypatch
):
    checkpoint = tiny("qwen2_windowed")
    model = checkpoint.load(each_device)
    model.core.runtime.rows.geometry.margin = 0
    generator = new_generator(model, PROMPT, chunk_size=chunk_size)
    sizes = []
    run = Runtime._run

    def counted(runtime, step, *more):
        sizes.append(len(step.tokens))
        return run(runtime, step, *more)

    monkeypatch.setattr(Runtime, "_run", counted)
    check_tree_and_gather(checkpoint, model, generator, *random_tree(256, reach=40))
    assert sizes[0] == (chunk_size or 256)


def test_block_sparse_attention_counts_blocks_by_depth(each_device):
    narrow = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 1}
    checkpoint = phi3small.checkpoint(**narrow, rope_scaling=None)
    model = checkpoint.load(each_device)
    check_tree_and_gather(checkpoint, model, new_generator(model, PROMPT), *random_tree(30))


def test_a_tree_runs_with_the_adapter_and_goes_when_that_changes(each_device):
    model = tiny("llama").load(each_device)
    adapter = tiny_adapter("llama")
    adapters = kvext.Adapters(model)
    adapters.load(adapter.folder, "a")
    generator = with_tree(model)
    generator.set_active_adapter(adapters, "a")
    generator.append_tokens([20, 21])
    adapter.assert_exact(generator)
    check_tree_and_gather(adapter, model, generator, TOKENS, PARENTS)


def test_int8_kv_is_gathered_with_its_scales(each_device):
    checkpoint = tiny("llama")
    model = checkpoint.load(each_device, cache_dtype="int8", prefix_cache=False)
    generator = new_generator(model, PROMPT)
    found = list(generator.get_tree_logits(TOKENS, PARENTS))
    with computes(model, 1):
        generator.append_tokens([20, 31, 32, 5])
    found.append(generator.get_logits()[0, 0])
    rows = [*expected(list, PROMPT), [*PROMPT, 20, 31, 32, 5]]
    assert_close(found, [new_generator(model, row).get_logits()[0, 0] for row in rows])
    assert mean_kl([checkpoint.logits(row) for row in rows], found) < 1e-3


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("has_kv", [True, False])
def test_a_tree_follows_an_image(name, has_kv, each_device):
    checkpoint = images.seeing(name)
    logits_of = partial(images.logits, checkpoint)
    prompt = images.question(images.random_image(3, 4), n_after=0)
    generator = new_generator(checkpoint.load(each_device, prefix_cache=False))
    images.append(generator, prompt)
    if not has_kv:  # The image and the tree then share a pass.
        prompt.pop()
        generator.rewind_to(len(prompt))
    assert_close(generator.get_tree_logits(TOKENS, PARENTS), expected(logits_of, prompt))
    generator.append_tokens([20, 31, 5])
    assert_close(generator.get_logits()[0, 0], logits_of([*prompt, 20, 31, 5]))


def test_a_tree_on_a_compacted_row_keeps_its_positions(checkpoint, model):
    generator = new_generator(model, PROMPT)
    oracle = OracleRow()
    oracle.extend(PROMPT)
    for each in generator, oracle:
        each.compact([0, 1, *range(9, 21)])

    def logits_of(path):
        branch = oracle.copy()
        branch.extend(path)
        return branch.logits(checkpoint.reference).numpy()

    assert_close(generator.get_tree_logits(TOKENS, PARENTS), expected(logits_of, []))
    with computes(model, 1):
        generator.append_tokens([20, 31, 5])
    assert_close(generator.get_logits()[0, 0], logits_of([20, 31, 5]))


def test_several_appends_go_down_one_tree(checkpoint, model, monkeypatch):
    generator = with_tree(model)
    moved = []
    move = PageStorage.move_slots
    monkeypatch.setattr(
        PageStorage, "move_slots", lambda *given: moved.append(len(given[2])) or move(*given)
    )
    with computes(model, 0):
        for token in 20, 31, 32:
            generator.append_tokens([token])
            checkpoint.assert_exact(generator)
    assert moved == [6, 2]  # each time, the node and those below it
    with computes(model, 2):
        generator.append_tokens([23, 5])
    checkpoint.assert_exact(generator)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "random_seed": 3}, {"speculation": {"ngram_size": 1}}]
)
def test_steps_go_along_a_tree(checkpoint, model, options):
    plain, generator = (new_generator(model, PROMPT, **options, **NO_EOS) for _ in range(2))
    tokens = generate(plain, 9)
    a, b, c = tokens[len(PROMPT) + 1 :][:3]
    generate(generator, 1)
    with computes(model, 1 + 6):  # The generated token joins the tree's pass.
        generator.get_tree_logits([2, 5, a, 2, b, c], [-1, 0, -1, 2, 2, 4])
    with computes(model, 0):
        generate(generator, 4)
    assert generate(generator, 4) == tokens
    checkpoint.assert_exact(generator)


def test_equal_branches_are_computed_once(checkpoint, model):
    generator = new_generator(model, PROMPT)
    tree = [10, 11, 10, 12, 10, 11], [-1, 0, -1, 2, -1, 4]
    with computes(model, 3):
        assert_close(generator.get_tree_logits(*tree), expected(checkpoint.logits, PROMPT, *tree))
        generator.append_tokens([10])
        generator.append_tokens([12])
    checkpoint.assert_exact(generator)


def test_a_tree_changes_nothing_that_is_visible(model):
    def visible(has_tree):
        generator = new_generator(model, PROMPT, do_sample=True, random_seed=1, **NO_EOS)
        generate(generator, 1)
        generator.set_logits(np.arange(VOCAB) / 50)
        if has_tree:
            generator.get_tree_logits(TOKENS, PARENTS)[:] = 0
        shown = generator.token_count(), generator.get_next_tokens().tolist()
        return generator.get_output("logits"), (shown, generate(generator, 3))

    (output, tokens), (plain_output, plain_tokens) = visible(True), visible(False)
    assert tokens == plain_tokens
    assert_close(output, plain_output)


@pytest.mark.parametrize("name", ["phi3_narrow", "phi3_windowed"])
@pytest.mark.parametrize("length", [T - 2, T])
@pytest.mark.parametrize("appends", [[[20], [21], [22], [23]], [[20, 31, 32]], [[10, 11]]], ids=str)
def test_a_branch_crosses_the_rope_threshold(name, length, appends, each_device):
    checkpoint = tiny(name)
    model = checkpoint.load(each_device, prefix_cache=False)
    prompt = random_tokens(length)
    generator = new_generator(model, prompt)
    assert_close(generator.get_tree_logits(TOKENS, PARENTS), expected(checkpoint.logits, prompt))
    with computes(model, 0):
        checkpoint.assert_exact(generator)
        for tokens in appends:
            generator.append_tokens(tokens)
            checkpoint.assert_exact(generator)
    crosses_now = generator.token_count() == T
    with computes(model, T + 1 if crosses_now else 1):
        generator.append_tokens([5])
    checkpoint.assert_exact(generator)
    assert model.cache_stats().used_bytes == 3 * PAGE_BYTES
    assert_pool_is_sound(model)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
@pytest.mark.parametrize("path", [[10, 11, 12], [10], [20, 31], [20, 21, 5]], ids=str)
def test_a_recurrent_model_takes_a_pass_for_each_branch(name, path, each_device):
    checkpoint = tiny(name)
    model = checkpoint.load(each_device)
    generator = new_generator(model, PROMPT, **NO_EOS)
    prompt = generate(generator, 1)
    before = model.cache_stats().computed_tokens
    assert_close(generator.get_tree_logits(TOKENS, PARENTS), expected(checkpoint.logits, prompt))
    assert model.cache_stats().computed_tokens - before <= 1 + 3 + 4 + 3
    generator.append_tokens(path)
    checkpoint.assert_exact(generator)
    generator.append_tokens([5])
    checkpoint.assert_exact(generator)
    assert model.cache_stats().computed_tokens - before <= 11 + len(path) + 1
    assert_pool_is_sound(model)


def test_each_row_of_a_padded_batch_has_its_own_tree(checkpoint, model):
    rows = [PROMPT, PROMPT[:15]]
    generator = new_generator(model, [PROMPT, [PAD] * 6 + rows[1]], batch_size=2)
    for index, row in enumerate(rows):
        logits = generator.get_tree_logits(TOKENS, PARENTS, row=index)
        assert_close(logits, expected(checkpoint.logits, row))
    with computes(model, 0):
        generator.append_tokens([[20, 21, 22], [20, 31, PAD]])
    with computes(model, 2):
        generator.append_tokens([[23, 5], [32, 5]])
    checkpoint.assert_exact(generator, [[*rows[0], 20, 21, 22, 23, 5], [*rows[1], 20, 31, 32, 5]])


def test_rows_with_the_same_nodes_in_other_shapes_share_none_of_them(checkpoint, model):
    generator = new_generator(model, [PROMPT, PROMPT], batch_size=2)
    tokens = list(range(10, 50))
    generator.get_tree_logits(tokens, [-1] + [0] * 39, row=0)
    generator.get_tree_logits(tokens, range(-1, 39), row=1)
    generator.append_tokens([[10], [10]])
    generator.append_tokens([[30, 5], [*tokens[1:], 5]], padded=False)
    checkpoint.assert_exact(generator, [[*PROMPT, 10, 30, 5], [*PROMPT, *tokens, 5]])


def test_beams_go_on_as_without_a_tree(model):
    plain, generator = (new_generator(model, PROMPT, num_beams=3, **NO_EOS) for _ in range(2))
    generate(generator, 2)
    generator.get_tree_logits(range(VOCAB), [-1] * VOCAB)
    assert generate(generator, 4) == generate(plain, 6)


def test_forks_take_different_branches_of_one_tree(checkpoint, model):
    generator = with_tree(model)
    twins = [generator.fork(), generator.fork(), generator]
    for twin, path in zip(twins, ([20, 31, 32], [10, 11], [20, 21, 22, 23]), strict=True):
        with computes(model, 1):
            twin.append_tokens([*path, 5])
    for twin in twins:
        twin.append_tokens([6])
        checkpoint.assert_exact(twin)
    assert_pool_is_sound(model)


def test_a_joint_append_takes_each_fork_along_its_own_branch(checkpoint, model):
    twins = [with_tree(model)]
    twins += [twins[0].fork(), twins[0].fork()]
    with computes(model, 2):
        model.append_tokens(twins, [[20, 31, 5], [10, 11, 5], [20]])
    model.generate_next_tokens(twins)
    for twin in twins:
        checkpoint.assert_exact(twin)


def test_reading_a_row_leaves_its_tree_in_place(checkpoint, model):
    plain = new_generator(model, PROMPT)
    plain.append_tokens([20, 31])
    generator = with_tree(model)
    generator.append_tokens([20, 31])
    assert_close(generator.get_output("logits")[0], checkpoint.all_logits([*PROMPT, 20, 31])[-2:])
    assert_close(generator.get_attention(2), plain.get_attention(2))
    assert_close(generator.score([32, 5]), plain.score([32, 5]))
    with computes(model, 1):
        generator.append_tokens([32, 5])
    checkpoint.assert_exact(generator)


def test_a_rewind_drops_the_tree_and_its_pages():
    checkpoint = tiny("llama")
    model = checkpoint.load()
    generator = new_generator(model, PROMPT)
    generator.get_tree_logits(*random_tree(60))
    assert model.cache_stats().used_bytes == 6 * PAGE_BYTES
    generator.rewind_to(len(PROMPT))
    assert model.cache_stats().used_bytes == 2 * PAGE_BYTES
    generator.get_tree_logits(TOKENS, PARENTS)
    generator.rewind_to(len(PROMPT) - 1)
    generator.append_tokens([20, 21])
    checkpoint.assert_exact(generator)


def test_a_save_leaves_the_tree_out_of_the_file_and_on_the_row(checkpoint, model, tmp_path):
    generator = with_tree(model)
    generator.append_tokens([20])
    generator.save(tmp_path / "state")
    loaded = kvext.Generator.load(model, tmp_path / "state")
    for each, n_computed in (generator, 1), (loaded, 3):
        with computes(model, n_computed):
            each.append_tokens([31, 32, 5])
        checkpoint.assert_exact(each)


def test_nodes_reach_the_prefix_index_only_once_they_are_gathered():
    checkpoint = tiny("llama")
    model = checkpoint.load()
    generator = new_generator(model, PROMPT)
    branch = list(range(40, 70))
    tokens = [10, 11, *branch]
    generator.get_tree_logits(tokens, [-1, 0, -1, *range(2, 31)])
    with computes(model, len(PROMPT) - 16 + len(tokens)):  # the tokens as they lie in the slots
        checkpoint.assert_exact(new_generator(model, PROMPT + tokens))
    generator.append_tokens([*branch, 5])
    with computes(model, len(PROMPT) + len(branch) - 48):
        checkpoint.assert_exact(new_generator(model, PROMPT + branch))


def test_a_tree_that_does_not_fit_is_refused_and_one_that_does_gives_way():
    checkpoint = tiny("llama")
    model = checkpoint.load(max_cache_bytes=3 * PAGE_BYTES)
    generator = with_tree(model)
    with pytest.raises(kvext.CacheFullError):
        generator.get_tree_logits(*random_tree(28))
    generator.append_tokens([20, 31])
    checkpoint.assert_exact(generator)
    generator.get_tree_logits(*random_tree(25))
    generator.append_tokens([2] * 25)
    checkpoint.assert_exact(generator)
    assert_pool_is_sound(model)


def test_a_fork_with_no_room_to_gather_computes_its_branch_later():
    checkpoint = tiny("llama")
    model = checkpoint.load(max_cache_bytes=2 * PAGE_BYTES)
    generator = with_tree(model)
    twin = generator.fork()
    twin.append_tokens([20, 31])
    checkpoint.assert_exact(twin)
    generator.append_tokens([10, 11])
    checkpoint.assert_exact(generator)
    generator.close()
    with computes(model, 3):
        twin.append_tokens([5])
    checkpoint.assert_exact(twin)


def test_the_longest_branch_must_fit_the_context_but_not_all_the_nodes(each_device):
    checkpoint = variant("gpt2", {"max_position_embeddings": len(PROMPT) + 4})
    generator = new_generator(checkpoint.load(each_device), PROMPT)
    assert_close(generator.get_tree_logits(TOKENS, PARENTS), expected(checkpoint.logits, PROMPT))
    with pytest.raises(ValueError, match=r"parents gives a branch of 5 tokens after 21, but .* 25"):
        generator.get_tree_logits([*TOKENS, 5], [*PARENTS, 8])


@pytest.mark.parametrize(
    ("tokens", "parents", "error", "message"),
    [
        ([5, 6], [-1, 1], ValueError, r"parents\[1\] is 1, but must be the index of an earlier"),
        ([5, 6], [1, -1], ValueError, r"parents\[0\] is 1,"),
        ([5, 6], [-1, -2], ValueError, r"parents\[1\] is -2,"),
        ([5, 6], [-1], ValueError, r"parents has shape \[1\], but must be \[2\]"),
        ([5, 6], [[-1, 0]], ValueError, r"parents has shape \[1, 2\]"),
        ([5, 6], [-1.0, 0.0], TypeError, "parents must hold integers"),
        ([5], None, TypeError, "parents must hold integers"),
        ([5] * 257, [-1] * 257, ValueError, "tokens holds 257 ids, but a tree has at most 256"),
        ([VOCAB], [-1], ValueError, "tokens holds the id 131 at index 0"),
        ("ab", [-1, 0], TypeError, "tokens must be integer token ids"),
    ],
)
def test_bad_input_is_named_and_leaves_the_last_tree(checkpoint, tokens, parents, error, message):
    generator = with_tree(model := checkpoint.load())
    with computes(model, 0):
        with pytest.raises(error, match=message):
            generator.get_tree_logits(tokens, parents)
        generator.append_tokens([20, 31])
    checkpoint.assert_exact(generator)


def test_a_tree_needs_one_row_that_has_tokens_and_may_be_empty(checkpoint):
    generator = new_generator(checkpoint.load(), batch_size=2)
    generator.append_tokens(PROMPT, row=0)
    assert generator.get_tree_logits([], [], row=0).shape == (0, VOCAB)
    for row, message in (None, "needs row="), (1, "row 1 is empty"), (2, "row is 2, but"):
        with pytest.raises(ValueError, match=message):
            generator.get_tree_logits([5], [-1], row=row)


def test_an_empty_tree_frees_the_last_one(checkpoint, model):
    generator = new_generator(model, PROMPT)
    before = model.cache_stats().used_bytes
    generator.get_tree_logits(*random_tree(40))
    generator.get_tree_logits([], [])
    assert model.cache_stats().used_bytes == before
    checkpoint.assert_exact(generator)


FAULTY_CALLS = {
    "tree": lambda generator: generator.get_tree_logits([20, 31, 7, 32, 8], [-1, 0, 0, 1, 3]),
    "gather": lambda generator: generator.append_tokens([20]),
    "cross": lambda generator: generator.append_tokens([20, 21, 22]),
}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama", "gather"),
        pytest.param("phi3_narrow", "cross", marks=pytest.mark.slow),
        pytest.param("phi3_narrow", "tree", marks=pytest.mark.slow),
    ],
)
def test_a_fault_at_any_stage_spoils_neither_the_tree_nor_a_fork_that_shares_it(name, call):
    checkpoint = tiny(name)
    model = checkpoint.load()
    prompt = random_tokens(T - 2)
    whole = [*prompt, 20, 21, 22, 23, 5]
    after = checkpoint.logits(whole)
    original = with_tree(model, prompt)
    for stage in stages(partial(FAULTY_CALLS[call], original.fork())):
        generator = original.fork()
        fails(partial(FAULTY_CALLS[call], generator), stage, ERRORS[stage % 3], model)
        assert_pool_is_sound(model)
        generator.append_tokens(whole[generator.token_count() :])
        assert_close(generator.get_logits()[0, 0], after)
    original.append_tokens([10, 11, 12, 5])
    checkpoint.assert_exact(original)
