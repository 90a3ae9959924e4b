"""Every public argument, with every kind of wrong value: a result, or an error and no change."""

import copy
import inspect
import json
from dataclasses import fields
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvext
from examples import ternary_model
from kvext import ops
from kvext.errors import InputError
from kvext.search.options import SearchOptions
from tests.adapters import tiny_adapter
from tests.checkpoints import VOCAB, new_generator, talker
from tests.editing.faults import assert_pool_is_sound

NAN = float("nan")
WRONG = [
    *[None, True, -1, 2**31, 2**32 + 5, 10**30, 10**5000, 1.5, NAN, float("inf"), 1j],
    *["", "text", "\0", "\ud800", "a" * 5000, "[]", b"bytes", Path("absent"), object(), len],
    *[
        [],
        [[]],
        [None],
        ["a"],
        [1.5],
        [NAN],
        [-1],
        [2**32 + 5],
        [10**30],
        [[1], [1, 2]],
        {},
        {1: 2},
    ],
    *[{5}, range(10**8), np.zeros((2, 2, 2), int), np.array([2**63], np.uint64), np.array([5, 6])],
    *[torch.tensor(NAN), torch.tensor([5, 6]), torch.zeros(2, 2), torch.ones(1, 2, 1, 8).bool()],
    *[torch.empty(1, 2, 1, 8, device="meta"), torch.eye(2).to_sparse(), torch.ones(1, 2).cfloat()],
]


def world():
    model = talker().load()
    generator = new_generator(model, [5, 6, 7, 8], max_length=50)
    generator.save("state")
    cache = kvext.PagedCache(1, 2, 8)
    cache[0].update(*torch.ones(2, 1, 2, 3, 8))
    params, tokenizer = kvext.GeneratorParams(model), kvext.Tokenizer(model)
    adapters = kvext.Adapters(model)
    adapters.load(tiny_adapter("phi3_narrow").folder, "a")
    engine = kvext.Engine(model)
    request, running = engine.create_request(), engine.create_request()
    turn, buffer = kvext.TurnOptions(request), engine.create_event_buffer(9)
    request.cancel_turn(request.begin_turn([5]))
    running.begin_turn([5])
    engine.run(buffer), engine.run(buffer)
    config, pages = kvext.Config(talker().folder), torch.zeros(2, 4, 2, 16, 8)
    return SimpleNamespace(**locals())


def state(w):
    return (
        w.generator.get_sequence(0).tolist(),
        w.generator.token_count() and w.generator.get_logits().tobytes(),
        w.params.get_search_options(),
        w.params.get_speculative_options(),
        w.config.description.genai.values,
        w.tokenizer.decode([1, 70]),
        w.cache[0].seq_len,
        w.pages.tolist(),
        w.turn._terms,
        list(w.adapters._by_name),
        (setup := w.generator._search.setup).options,
        (bool(setup.grammar), bool(setup.adapter)),
        len(w.request._session.sequence),
    )


def calls(w):
    """By name: a function, and good values for all of its arguments."""
    g, t, p, x = w.generator, w.tokenizer, w.params, torch.ones(1, 2, 1, 8)
    one, folder = torch.tensor([1]).int(), talker().folder
    pages = {"k_pages": w.pages[0], "v_pages": w.pages[1]}
    sampling = {"temperature": 1.0, "top_k": 3, "top_p": 0.5}
    own = ternary_model.Model(ternary_model.Config(n_layers=1))
    loading = {"device": "cpu", "dtype": "auto", "quantize": None, "max_cache_bytes": None}
    found = [
        (
            kvext.Model,
            {
                "source": folder,
                **loading,
                "prefix_cache": True,
                "revision": None,
                "cache_dtype": "auto",
            },
        ),
        (
            w.model.generate_many,
            {"prompts": ["a"], "max_new_tokens": 1, "stop": "x", "logprobs": 1}
            | {
                "guidance": ("regex", "a+"),
                "speculation": {"ngram_size": 1},
                "adapter": (w.adapters, "a"),
            },
        ),
        (w.model.score_many, {"pairs": [("a", "b")]}),
        (kvext.Engine, {"model": w.model}),
        (w.engine.create_request, {"options": None}),
        (w.engine.create_event_buffer, {"capacity": 1}),
        (w.engine.run, {"buffer": w.buffer}),
        (kvext.RequestOptions().set_max_session_tokens, {"count": 9}),
        (w.request.begin_turn, {"tokens": [5], "turn_options": w.turn}),
        (w.request.cancel_turn, {"turn_id": 1}),
        (w.request.rewind_to_start_of_turn, {"turn_id": 1}),
        (w.running.set_draft_tokens, {"tokens": [5]}),
        (kvext.TurnOptions, {"request": w.request}),
        (w.turn.set_search_options, {"min_p": 0.5}),
        (w.turn.set_max_generated_tokens, {"count": 1}),
        (w.turn.set_min_generated_tokens, {"count": 1}),
        (w.turn.set_do_sample, {"value": True}),
        *[
            (getattr(w.turn, f"set_{name}"), {"value": 1})
            for name in (
                "temperature",
                "top_k",
                "top_p",
                "repetition_penalty",
                "no_repeat_ngram_size",
            )
        ],
        (kvext.Adapters, {"model": w.model}),
        (w.adapters.load, {"path": tiny_adapter("phi3_narrow").folder, "name": "b"}),
        (w.adapters.unload, {"name": "a"}),
        (w.turn.set_active_adapter, {"adapters": w.adapters, "name": "a"}),
        (g.set_active_adapter, {"adapters": w.adapters, "name": "a"}),
        (g.set_search_options, {"max_length": 40, "logit_bias": {5: 1}}),
        (g.set_guidance, {"type": "regex", "data": "a+", "enable_ff_tokens": False}),
        (w.turn.set_seed, {"seed": 1}),
        (w.turn.set_stop_strings, {"strings": ["a"]}),
        (w.turn.set_guidance, {"type": "regex", "data": "a+"}),
        (kvext.Config, {"source": folder, "revision": None}),
        (w.config.overlay, {"json": "{}"}),
        (w.config.append_provider, {"provider": "cpu"}),
        (w.config.set_provider_option, {"provider": "cuda", "key": "device_id", "value": "0"}),
        (kvext.GeneratorParams, {"model": w.model}),
        (p.set_search_options, p.get_search_options()),
        (p.set_speculative_options, {"ngram_size": 2, "max_draft_tokens": 2, "draft_model": None}),
        (p.set_guidance, {"type": "regex", "data": "a+", "enable_ff_tokens": False}),
        (kvext.Generator, {"model": w.model, "params": p}),
        (g.append_tokens, {"tokens": [5], "row": 0, "padded": True}),
        (g.append_embeddings, {"rows": np.ones((1, 48)), "row": 0}),
        (g.rewind_to, {"length": 2, "row": 0}),
        (g.stream, {"max_new_tokens": 1, "stop": "x"}),
        (g.score, {"tokens": [5], "row": 0}),
        (g.compact, {"keep_index": [0, 2], "row": 0}),
        (g.save, {"path": "saved"}),
        (g.load, {"model": w.model, "path": "state"}),
        (g.set_logits, {"logits": np.zeros(VOCAB)}),
        (g.get_output, {"name": "logits"}),
        (g.get_sequence, {"index": 0}),
        (g.token_count, {"row": 0}),
        (g.stop_reason, {"row": 0}),
        (g.set_runtime_option, {"key": "terminate_session", "value": "0"}),
        (kvext.Tokenizer, {"model": w.model, "revision": None}),
        (t.update_options, {"skip_special_tokens": "true", "chat_template_kwargs": "{}"}),
        (t.encode, {"text": "a"}),
        (t.encode_batch, {"texts": ["a"]}),
        (t.decode, {"tokens": [5]}),
        (t.decode_batch, {"tokens": [[5]]}),
        (t.to_token_id, {"token": "a"}),
        (t.create_stream().decode, {"token": 5}),
        (kvext.TokenizerStream, {"tokenizer": t}),
        (
            t.apply_chat_template,
            {"messages": json.dumps([{"role": "user", "content": "a"}]), "template_str": None}
            | {"tools": None, "add_generation_prompt": None, "continue_final_message": False},
        ),
        (kvext.Tensor, {"array": [5]}),
        (kvext.sample, {"logits": torch.ones(1, 5), **sampling}),
        (
            kvext.generate,
            {"model": own, "prompt_tokens": [[5]], "max_new_tokens": 1, **sampling}
            | {"eos_token_id": 2, "context_overflow": "error"},
        ),
        (kvext.trim_kv_cache, {"past_kv": w.cache, "n_trim": 1}),
        (kvext.gather_kv_cache, {"past_kv": w.cache, "keep_index": [1]}),
        (
            kvext.PagedCache,
            {"n_layers": 1, "n_kv_heads": 1, "head_dim": 8, "batch_size": 1}
            | {"dtype": torch.float32, "device": "cpu"},
        ),
        (w.cache[0].update, {"k": x, "v": x}),
        (w.cache[0].attend, {"q": x, "k": x, "v": x, "scale": 1.0}),
        (ops.append, pages | {"k": x[:, :, 0], "v": x[:, :, 0], "slots": one}),
        (ops.compact, pages | {"src_slots": one, "dst_slots": one + 1}),
        (
            ops.decode_attention,
            {"q": x[:, :, 0], **pages, "page_table": one[None], "kv_lens": one, "kv_starts": None}
            | {"scale": 1.0, "window": 2, "return_lse": False},
        ),
        (kvext.register_execution_provider_library, {"provider": "cpu", "path": "a"}),
        (kvext.unregister_execution_provider_library, {"provider": "cpu"}),
        (kvext.set_log_options, {"enabled": True}),
        (kvext.set_log_callback, {"callback": None}),
    ]
    return {function.__qualname__: (function, good) for function, good in found}


def run(function, arguments):
    result = function(**arguments)
    return list(result) if inspect.isgenerator(result) else result


def is_ours(error):
    """Raised on purpose, by kvext or its native modules, and not deep in some library."""
    if isinstance(error, InputError | kvext.CacheFullError):
        return len(str(error)) < 600
    if isinstance(error, OSError):
        return error.filename is not None
    return isinstance(error, TypeError) and " must " in str(error) and "indices" not in str(error)


@pytest.fixture(autouse=True)
def _offline_and_elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_any_wrong_value_is_refused_clearly_and_changes_nothing():
    w, faults = world(), []
    before, table = state(w), calls(w)
    for name in list(table):
        run(*calls(world())[name])
        for argument in table[name][1]:
            for index, value in enumerate(WRONG):
                function, good = table[name]
                try:
                    run(function, good | {argument: value})
                except Exception as error:
                    if not is_ours(error) or state(w) != before:
                        faults.append(f"{name}({argument}=WRONG[{index}]): {error!r:.150}")
                if state(w) != before:
                    w = world()
                    table = calls(w)
    assert not faults, "\n".join(faults)
    assert_pool_is_sound(w.model)


def test_the_sweep_covers_every_public_argument():
    table = calls(world())
    public = [getattr(module, name) for module in (kvext, ops) for name in module.__all__]
    classes = [each for each in public if inspect.isclass(each) and type(each) is type]
    members = [getattr(each, name) for each in classes for name in vars(each) if name[0] != "_"]
    # Users only read these three, and do not make the error. The last needs a GPU.
    apart = (
        kvext.EngineEvent,
        kvext.TurnUsage,
        kvext.EngineCapabilities,
        kvext.CacheFullError,
        kvext.set_current_gpu_device_id,
    )
    for function in [*classes, *filter(inspect.isroutine, public + members)]:
        if function not in apart:
            parameters = inspect.signature(function).parameters.values()
            names = {p.name for p in parameters if p.kind != p.VAR_KEYWORD} - {"self"}
            assert names <= set(table[function.__qualname__][1] if names else ()), function
    options = table["GeneratorParams.set_search_options"][1]
    assert set(options) == {field.name for field in fields(SearchOptions)}


def test_every_call_after_close_says_so():
    w = world()
    g = w.generator
    bound = [(f, good) for f, good in calls(w).values() if getattr(f, "__self__", None) is g]
    plain = [g.generate_next_token, g.fork, g.get_logits, g.get_next_tokens, g.is_done, g.reset]
    g.close()
    for call in [*(partial(f, **good) for f, good in bound), *plain, g.snapshot_state]:
        with pytest.raises(InputError, match="closed"):
            call()


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_arrays_may_be_changed_after_the_call(convert):
    untouched, generator = (world().generator for _ in range(2))
    for method, value in [
        ("append_tokens", [9, 10]),
        ("append_embeddings", np.ones((40, 48), np.float32)),  # a crossing, which reads them again
        ("rewind_to", 30),
        ("set_logits", np.arange(VOCAB, dtype=np.float32)),
    ]:
        getattr(untouched, method)(value)
        getattr(generator, method)(given := convert(value))
        given[...] = 0
        generator.get_logits()[...] = generator.get_sequence(0)[...] = 0
        np.testing.assert_array_equal(generator.get_logits(), untouched.get_logits())


def test_nul_is_text_and_a_lone_surrogate_is_named():
    tokenizer = kvext.Tokenizer(talker().folder)
    assert tokenizer.decode(tokenizer.encode("a\0b")) == "a\0b"
    with pytest.raises(InputError, match="lone surrogate at index 1"):
        tokenizer.encode("a\udc80")


def test_what_would_silently_do_nothing_raises():
    model = talker().load()
    with pytest.raises(AttributeError, match="max_length"):
        kvext.GeneratorParams(model).max_length = 9
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(model)
    overlay = '{"model": {"decoder": {"session_options": {"%s": 1}}}}'
    kvext.Config(talker().folder).overlay(overlay % "log_severity_level")
    with pytest.raises(InputError, match="did you mean intra_op_num_threads"):
        kvext.Config(talker().folder).overlay(overlay % "intra_op_threads")


def test_decode_batch_takes_any_list_of_rows():
    tokenizer = kvext.Tokenizer(talker().folder)
    for texts in [], ["a", "", "bcd"]:
        assert tokenizer.decode_batch(list(map(tokenizer.encode, texts))) == texts
