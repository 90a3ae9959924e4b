"""A decode step on CUDA: one recording, few launches, a graph, and one wait."""

import gc
import threading

import numpy as np
import pytest
import torch

import kvext
from kvext.ops import native, sdpa
from kvext.ops.cuda import CudaBackend
from tests.adapters import tiny_adapter
from tests.checkpoints import (
    NO_EOS,
    THRESHOLD,
    VOCAB,
    generate,
    mean_kl,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.test_adapters import loaded
from tests.traffic import watched

SAMPLED = {"do_sample": True, "random_seed": 3}
OPTIONS = {
    "greedy": {},
    "sampled": SAMPLED,
    "limits": SAMPLED | {"top_k": 0, "top_p": 0.9, "min_p": 0.01, "temperature": 1.3},
    "penalties": SAMPLED | {"repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
    "beams": {"num_beams": 2, "repetition_penalty": 1.2},
    "speculation": {"speculation": {"ngram_size": 1}, "repetition_penalty": 0.01},
}


@pytest.fixture
def recorders(cuda, monkeypatch):
    made, make = [], native.cuda_recorder
    monkeypatch.setattr(
        native, "cuda_recorder", lambda *given: made.append(make(*given)) or made[-1]
    )
    return made


def n_graphs(recorders):
    return sum(recorder.has_graph for recorder in recorders)


def batch(model, n_rows, **options):
    rows = [random_tokens(5, seed) for seed in range(n_rows)]
    return new_generator(model, rows, batch_size=n_rows, **NO_EOS, **options)


def test_edits_the_switch_and_a_growing_pool_between_replays_stay_exact(recorders):
    checkpoint = tiny("phi3_narrow")
    model = checkpoint.load("cuda")
    generator = new_generator(model, random_tokens(THRESHOLD - 4), **NO_EOS)
    for edit in [
        lambda: None,
        lambda: generator.rewind_to(THRESHOLD - 2),
        lambda: generator.append_tokens(random_tokens(3)),
        lambda: new_generator(model, random_tokens(100)),  # moves the pages
        lambda: generator.rewind_to(15),
    ]:
        edit()
        for _ in range(5):
            generate(generator, 1)
            checkpoint.assert_exact(generator)
    assert 2 <= n_graphs(recorders) <= 3


def test_row_counts_share_a_graph_within_their_bucket(recorders):
    checkpoint = tiny("gpt2")
    model = checkpoint.load("cuda")
    new_generator(model, random_tokens(70))  # so that the pool need not grow
    for n_rows in (4, 3):
        with batch(model, n_rows) as generator:
            generate(generator, 4)
            checkpoint.assert_exact(generator, list(map(generator.get_sequence, range(n_rows))))
    assert n_graphs(recorders) == 1


def test_graphs_share_a_workspace_and_follow_it_when_it_grows(recorders, monkeypatch):
    addresses, take = {}, native.Workspace.__call__

    def noting(workspace, n_bytes):
        addresses.setdefault(workspace, []).append(address := take(workspace, n_bytes))
        return address

    checkpoint = tiny("llama")
    model = checkpoint.load("cuda")
    new_generator(model, random_tokens(200))
    small = new_generator(model, random_tokens(20), **NO_EOS)
    large = new_generator(model, [random_tokens(17, s) for s in range(8)], batch_size=8, **NO_EOS)
    monkeypatch.setattr(native.Workspace, "__call__", noting)
    for generator in (small, large, small):
        generate(generator, 4)
        checkpoint.assert_exact(
            generator, list(map(generator.get_sequence, range(len(generator.get_next_tokens()))))
        )
    used = max(addresses.values(), key=len)  # A prefill has a workspace of its own.
    assert used[0] != used[-1]
    assert n_graphs(recorders) == 2


@pytest.mark.parametrize("name", ["llama3", "qwen3", "gpt2", "llama_biased"])
@pytest.mark.parametrize(
    ("n_rows", "dtype", "quantize", "least", "most"),
    [
        (1, torch.bfloat16, None, 7, 7),
        (8, torch.bfloat16, None, 9, 9),  # Each norm has a launch of its own.
        (2, torch.float16, None, 11, 11),  # So has the conversion of each product's inputs.
        (2, torch.bfloat16, "int4", 11, 11),
        (40, torch.bfloat16, None, 12, 13),  # A product may have a launch that adds up its slices.
        (40, torch.bfloat16, "int4", 14, 15),
    ],
    ids=str,
)
def test_a_step_is_one_graph_of_few_launches(recorders, name, n_rows, dtype, quantize, least, most):
    generator = batch(tiny(name, dtype).load("cuda", "auto", quantize=quantize), n_rows)
    generate(generator, 3)
    with watched() as traffic:
        generator.generate_next_token()
    # Outside the two layers are the tables, the first norm, the list of splits and the head.
    n_outside = 1 + (name == "gpt2") + 3
    assert least <= (recorders[-1].n_launches - n_outside) / 2 <= most
    assert recorders[-1].has_graph
    called = [call[0] for call in traffic.calls]
    assert not {"mm", "addmm", "linear", "index_select"} & set(called)
    assert called.count("stride") == 4  # only the choice's tensors are checked again


def test_a_batch_whose_size_keeps_changing_records_each_size_once(recorders):
    model = tiny("llama").load("cuda")
    adapters = loaded(model, a=tiny_adapter("llama"), b=tiny_adapter("llama", ("q_proj",), 1))
    names = ["a", "b", None]
    prompts = [
        {"prompt": [3 + i], "max_new_tokens": 2 + i // 2, "adapter": (adapters, names[i % 3])}
        for i in range(24)
    ]
    new_generator(model, random_tokens(16 * 50))  # so that the pool need not grow
    counts = []
    for _ in range(2):
        list(model.generate_many(prompts, **NO_EOS))
        counts.append(len(recorders))
    assert counts == [5, 5]  # of 32, 16, 8, 4 and 2 tokens


@pytest.mark.parametrize("name", ["llama3", "qwen3_moe", "gpt_oss", "qwen3_5"])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_request_has_the_same_logits_alone_and_among_others(cuda, name, quantize):
    model = tiny(name, torch.bfloat16).load(cuda, "auto", quantize=quantize, prefix_cache=False)
    tokens, found = np.array([random_tokens(3, seed) for seed in range(64)]), []
    for n_rows in 1, 32, 64:
        generator = new_generator(model, batch_size=n_rows)
        for column in tokens[:n_rows].T:
            generator.append_tokens(column[:, None])
        found.append(torch.from_numpy(generator.get_logits()[0, 0]))
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])


@pytest.mark.parametrize("n_rows", [65, 260])
def test_logits_are_float32_in_a_step_too_large_to_record(cuda, n_rows):
    model = tiny("llama", torch.bfloat16).load(cuda, "auto")
    logits = torch.from_numpy(batch(model, n_rows).get_logits())
    assert (logits.bfloat16().float() == logits).float().mean() < 0.01


@pytest.mark.parametrize(("n_rows", "is_recorded"), [(64, True), (150, False)])
def test_experts_adapters_and_quantised_weights_take_no_torch_product_or_wait(
    recorders, n_rows, is_recorded
):
    model = tiny("qwen3_moe", torch.bfloat16).load("cuda", "auto", quantize="int4")
    generator = new_generator(model, batch_size=n_rows, **NO_EOS)
    if is_recorded:
        adapter = tiny_adapter("qwen3_moe", ("q_proj", "o_proj"))
        generator.set_active_adapter(loaded(model, a=adapter), "a")
    generator.append_tokens([[3 + row % 100] for row in range(n_rows)])
    generate(generator, 3)
    with watched() as traffic:
        generator.generate_next_token()
    called = [call[0] for call in traffic.calls]
    assert traffic.n_waits == 1
    assert n_graphs(recorders) == is_recorded
    # Without a recording, each layer's router is a dense matrix, and goes to cuBLAS.
    assert sum(map(called.count, ("mm", "addmm", "linear"))) == (0 if is_recorded else 2)


def test_a_callers_autocast_does_not_reach_the_model(cuda, monkeypatch):
    checkpoint, seen, attend = tiny("llama"), [], sdpa.attend

    def noting(*arguments):
        seen.append(torch.is_autocast_enabled("cuda"))
        return attend(*arguments)

    monkeypatch.setattr(sdpa, "attend", noting)
    with torch.autocast("cuda"):
        generator = new_generator(checkpoint.load(cuda), random_tokens(70))
        assert torch.is_autocast_enabled("cuda")
    assert seen == [False]
    checkpoint.assert_exact(generator)


def test_an_adapters_weights_are_made_on_the_models_stream(cuda, monkeypatch):
    model, used, lay_out = tiny("llama").load(cuda), set(), CudaBackend.matrix

    def noting(*arguments):
        used.add(torch.cuda.current_stream().cuda_stream)
        return lay_out(*arguments)

    adapter = tiny_adapter("llama")
    monkeypatch.setattr(CudaBackend, "matrix", noting)
    with torch.cuda.stream(torch.cuda.Stream()):
        loaded(model, a=adapter)
    assert used == {torch.cuda.current_stream().cuda_stream}


def test_a_sixteen_bit_model_decodes_rightly_on_either_path(each_cuda_path):
    checkpoint, logits = tiny("llama3", torch.float16), []
    generator = new_generator(checkpoint.load("cuda", "auto"), random_tokens(20), **NO_EOS)
    for _ in range(6):
        tokens = generate(generator, 1)
        logits.append(generator.get_logits()[0, 0])
    assert mean_kl(checkpoint.all_logits(tokens)[20:], logits) < 1e-4


def test_a_new_thread_and_the_garbage_collector_cannot_disturb_a_graph(recorders):
    checkpoint = tiny("llama")
    generator = new_generator(checkpoint.load("cuda"), random_tokens(5), **NO_EOS)
    cycle = [new_generator(checkpoint.load("cuda"), random_tokens(5), **NO_EOS)]
    generate(cycle[0], 3)
    cycle.append(cycle)
    del cycle, recorders[:]
    thread = threading.Thread(
        target=lambda: [(generate(generator, 1), gc.collect()) for _ in "abcd"]
    )
    thread.start()
    thread.join()
    assert (generator.token_count(), n_graphs(recorders)) == (9, 1)
    checkpoint.assert_exact(generator)


def test_a_model_keeps_to_one_stream_whichever_its_callers_are_on(cuda, monkeypatch):
    checkpoint, used, current = tiny("llama"), set(), native.current_stream
    generator = new_generator(checkpoint.load(cuda), **NO_EOS)
    monkeypatch.setattr(
        native, "current_stream", lambda gpu: used.add(current(gpu)) or current(gpu)
    )
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            generator.append_tokens(random_tokens(20))
            generate(generator, 3)
            assert torch.cuda.current_stream() == stream
    assert used == {torch.cuda.current_stream().cuda_stream}
    checkpoint.assert_exact(generator)


def assert_one_wait_a_step(generator):
    generate(generator, 2)
    for _ in range(3):
        with watched() as traffic:
            generator.generate_next_token()
        assert traffic.n_waits == 1
        assert 0 < traffic.most_read < VOCAB * len(generator.get_next_tokens()) / 4


@pytest.mark.parametrize("n_rows", [1, 5, 20])
@pytest.mark.parametrize(
    "options", [*OPTIONS.values(), SAMPLED | {"num_beams": 2}], ids=[*OPTIONS, "sampled_beams"]
)
def test_a_step_waits_once_and_reads_back_no_logits(cuda, n_rows, options):
    assert_one_wait_a_step(batch(tiny("llama").load(cuda), n_rows, **options))


def test_a_grammars_mask_is_applied_on_the_device(cuda):
    model = talker().load(cuda)
    params = kvext.GeneratorParams(model)
    params.set_search_options(batch_size=3, **SAMPLED)
    params.set_guidance("regex", "[a-f]{9}")
    generator = kvext.Generator(model, params)
    generator.append_tokens([[5], [6], [7]])
    assert_one_wait_a_step(generator)
    assert set(kvext.Tokenizer(model).decode(generator.get_sequence(2)[1:])) <= set("abcdef")


def test_many_prompts_wait_once_a_step(cuda):
    model, prompts = tiny("llama").load(cuda), [random_tokens(9, seed) for seed in range(6)]
    with watched() as traffic:
        results = list(model.generate_many(prompts, 4, **NO_EOS, **OPTIONS["penalties"]))
    assert [len(result.tokens) for result in results] == [4] * 6
    assert traffic.n_waits == 4


def test_sample_leaves_the_logits_on_the_device(cuda):
    logits = torch.randn(8, 500).to(cuda, torch.bfloat16)
    with watched() as traffic:
        tokens = kvext.sample(logits, 0.7, 40, 0.9)
    assert (traffic.n_waits, tokens.device) == (1, logits.device)
    assert traffic.most_read < 500


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_seed_gives_the_cpus_tokens_whatever_the_batch(cuda, options):
    def first_row(device, n_rows):
        return generate(batch(tiny("llama").load(device), n_rows, **options), 12)

    assert first_row("cpu", 1) == first_row(cuda, 1) == first_row(cuda, 3)


def test_sampled_beams_repeat_with_their_seed(cuda):
    model = tiny("llama").load(cuda)
    runs = [
        generate(batch(model, n_rows, num_beams=3, do_sample=True, random_seed=seed), 8)
        for n_rows, seed in [(1, 1), (2, 1), (1, 2)]
    ]
    assert runs[0] == runs[1] != runs[2]
