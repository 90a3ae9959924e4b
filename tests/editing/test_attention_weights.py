"""`get_attention` equals the weights of transformers' eager attention."""

import copy

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import kvext
from kvext.errors import InputError
from tests.adapters import tiny_adapter
from tests.checkpoints import (
    NO_EOS,
    PAD,
    PAGE_BYTES,
    RECIPES,
    Checkpoint,
    assert_close,
    generate,
    new_generator,
    random_tokens,
    tiny,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing import images
from tests.editing.faults import assert_pool_is_sound
from tests.nn import phi3small

# One of each kind of attention. The slow tests take all other families, and CUDA takes only these.
KINDS = ["phi3_narrow", "gemma2", "gemma4", "gpt_oss", "ministral3", "qwen3_5", "lfm2"]


def eager_weights(reference, run):
    """Return [n_attention_layers, n_heads, n_queries, n_keys] from `run(an eager copy)`."""
    eager = copy.deepcopy(reference)
    eager.set_attn_implementation("eager")
    found = []
    for name, module in eager.named_modules():
        if name.endswith((".self_attn", ".attn")):
            module.register_forward_hook(lambda _module, _inputs, out: found.append(out[1][0]))
    with torch.no_grad():
        run(eager)
    return torch.stack(found).numpy()


def expected(checkpoint, tokens):
    reference = (len(tokens) > T and checkpoint.long_reference) or checkpoint.reference
    ids = torch.tensor(np.asarray(tokens, np.int64))[None]
    return eager_weights(reference, lambda eager: eager(ids, use_cache=False))


def assert_means(generator, weights, counts, row=None, tolerance=2e-5):
    for n_queries in counts:
        found = generator.get_attention(n_queries, row)
        assert found.dtype == np.float32
        means = weights[:, :, -n_queries:].mean(2)
        assert found.shape == means.shape
        np.testing.assert_allclose(found, means, rtol=0, atol=tolerance, equal_nan=False)


def check_family(checkpoint, device):
    model = checkpoint.load(device)
    generator = new_generator(model, random_tokens(T), **NO_EOS)
    assert_means(generator, expected(checkpoint, random_tokens(T)), [1, T])
    tokens = generate(generator, 1)  # It has no K/V yet, and takes the row across the threshold.
    assert_means(generator, expected(checkpoint, tokens), [1, 5])
    checkpoint.assert_exact(generator)
    assert_pool_is_sound(model)


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_attention_matches_transformers(name, each_device):
    check_family(tiny(name), each_device)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(RECIPES.keys() - KINDS))
def test_every_other_family_matches_transformers(name):
    check_family(tiny(name), "cpu")


def test_block_sparse_layers_match_the_plain_pass(each_device):
    checkpoint = phi3small.checkpoint(hidden_size=64, num_attention_heads=4, rope_scaling=None)
    found = []

    class Softmaxes(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if function is torch.Tensor.softmax:
                found.append(result.numpy())
            return result

    with Softmaxes():
        checkpoint.logits(random_tokens(50))
    generator = new_generator(checkpoint.load(each_device), random_tokens(50))
    assert_means(generator, np.reshape(found, (2, 4, 50, 50)), [1, 7, 50])


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_queries_may_reach_back_past_freed_pages_and_across_passes(name):
    checkpoint = tiny(name)
    model = checkpoint.load()
    model.core.runtime.rows.geometry.margin = 2
    generator = new_generator(model, random_tokens(150), chunk_size=40)
    assert_means(generator, expected(checkpoint, random_tokens(150)), [2, 60, 150])
    checkpoint.assert_exact(generator)


def test_int8_kv_changes_the_weights_only_by_its_rounding(each_device):
    checkpoint = tiny("qwen3")
    generator = new_generator(checkpoint.load(each_device, cache_dtype="int8"), random_tokens(50))
    assert_means(generator, expected(checkpoint, random_tokens(50)), [1, 50], tolerance=0.01)


def test_the_default_precision_is_near_even_under_autocast(each_device):
    checkpoint = tiny("llama", torch.float16)
    generator = new_generator(checkpoint.load(each_device, "auto"), random_tokens(50))
    weights = expected(checkpoint, random_tokens(50))
    with torch.autocast("cpu"):
        assert_means(generator, weights, [1, 50], tolerance=2e-3)


def test_an_adapter_applies(each_device):
    adapter = tiny_adapter("llama")
    model = tiny("llama").load(each_device)
    adapters = kvext.Adapters(model)
    adapters.load(adapter.folder, "a")
    generator = new_generator(model, random_tokens(20))
    generator.set_active_adapter(adapters, "a")
    assert_means(generator, expected(adapter, random_tokens(20)), [1, 20])


@pytest.mark.parametrize("name", images.KINDS)
def test_an_images_tokens_attend_as_in_transformers(name, each_device):
    checkpoint = images.seeing(name)
    tokens = images.question(images.random_image(5, 8))
    weights = eager_weights(
        checkpoint.reference,
        lambda eager: images.all_logits(Checkpoint(checkpoint.folder, eager), tokens),
    )
    generator = new_generator(checkpoint.load(each_device), chunk_size=19)
    images.append(generator, tokens)
    assert_means(generator, weights, [1, 20, len(tokens)])


def test_padding_has_no_weight_and_is_no_query():
    checkpoint = tiny("llama")
    generator = new_generator(checkpoint.load(), [[5, 6, 7, 8], [PAD, PAD, 9, 10]], batch_size=2)
    generator.append_tokens([[5, 6, 7], [11, PAD, PAD]])
    generator.append_tokens([[5, 6], [12, PAD]])
    weights = np.zeros((2, 3, 4, 9), np.float32)
    weights[..., [2, 3, 4, 7]] = expected(checkpoint, [9, 10, 11, 12])
    assert_means(generator, weights, [1, 4], row=1)


def test_in_a_compacted_row_the_queries_see_the_kept_kv(each_device):
    checkpoint = tiny("llama")
    tokens = random_tokens(40)
    kept = [0, *range(7, 40, 2)]
    generator = new_generator(checkpoint.load(each_device), tokens)
    generator.compact(kept)
    # The last three kept tokens run a second time, and see only the kept ones of the first time.
    again = kept[-3:]
    seen = torch.ones(43, 43, dtype=torch.bool).tril()
    seen[40:] = False
    for query, position in enumerate(again, 40):
        seen[query, [index for index in kept if index <= position]] = True
    weights = eager_weights(
        checkpoint.reference,
        lambda eager: eager(
            torch.tensor([tokens + [tokens[index] for index in again]]),
            position_ids=torch.tensor([[*range(40), *again]]),
            attention_mask=torch.where(seen, 0, -torch.inf)[None, None],
            use_cache=False,
        ),
    )
    assert_means(generator, weights[..., kept], [1, 3])


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"speculation": {"ngram_size": 1}}])
def test_it_describes_the_best_beam_and_ignores_a_draft(options):
    checkpoint = tiny("llama")
    generator = new_generator(
        checkpoint.load(), random_tokens(20), repetition_penalty=0.01, **options, **NO_EOS
    )
    for _ in range(4):
        tokens = generate(generator, 1)
        assert_means(generator, expected(checkpoint, tokens), [2])


def test_it_changes_nothing_even_where_a_compacted_row_would_cross_the_threshold():
    def future(reads):
        model = tiny("phi3_narrow").load()
        generator = new_generator(model, random_tokens(T), do_sample=True, random_seed=1, **NO_EOS)
        generator.compact([0, *range(10, T)])
        generator.append_tokens([5])
        generator.rewind_to(25)
        generator.append_tokens(random_tokens(6))
        generator.generate_next_token()
        if reads:
            generator.get_attention(5)
        shown = model.cache_stats().used_bytes, generator.get_next_tokens().tolist()
        outputs = generator.get_output("logits")
        generator.rewind_to(28)
        return (shown, generate(generator, 2)), outputs, generator.get_logits()

    plain, read = future(False), future(True)
    assert plain[0] == read[0]
    assert_close(read[1], plain[1])
    assert_close(read[2], plain[2])


def test_it_needs_no_page_after_an_append_and_runs_only_the_queries():
    model = tiny("llama").load(max_cache_bytes=3 * PAGE_BYTES)
    new_generator(model, random_tokens(45)).get_attention(8)
    assert model.cache_stats().computed_tokens == 45 + 8


def test_no_tensor_grows_with_the_square_of_the_length():
    sizes = []

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and address(result) != pool:
                sizes.append(result.numel())
            return result

    def address(tensor):
        return tensor.untyped_storage().data_ptr()

    generator = new_generator(tiny("llama").load(), random_tokens(1000))
    pool = address(generator.core.runtime.storage.block)
    with Sizes():
        weights = generator.get_attention(1000)
    assert weights.size <= max(sizes) < 1000 * 1000 / 4
    np.testing.assert_allclose(weights.sum(2), 1, atol=1e-5)


def test_bad_arguments_are_named():
    generator = new_generator(tiny("llama").load(), batch_size=2)
    with pytest.raises(InputError, match="cannot read the attention: row 0 is empty"):
        generator.get_attention(row=0)
    generator.append_tokens([[5, 6, 7], [PAD, 8, 9]])
    with pytest.raises(InputError, match="2 rows, so get_attention needs row="):
        generator.get_attention()
    for n_queries in 0, 3:
        with pytest.raises(InputError, match=f"n_queries is {n_queries}, but must be from 1 to 2"):
            generator.get_attention(n_queries, row=1)
