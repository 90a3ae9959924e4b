"""Every public argument is given every kind of odd value.

Unless the value is listed as valid for that argument, the call must raise a clear error and change
nothing.
"""

import asyncio
import copy
import hashlib
import inspect
import json
import shutil
from collections.abc import AsyncIterable, Iterator
from functools import cache, partial, wraps
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvext
from examples import ternary_model
from kvext import ops
from kvext.errors import InputError
from kvext.genai import IGNORED_OPTIONS
from kvext.options import SEARCH_OPTIONS
from tests.adapters import tiny_adapter
from tests.checkpoints import VOCAB, new_generator, talker
from tests.editing.faults import assert_pool_is_sound
from tests.vision.models import file_of, picture, with_vision

NAN = float("nan")
ODD_VALUES = {
    "None": None,
    "True": True,
    "0": 0,
    "-1": -1,
    "2**31": 2**31,
    "2**32+5": 2**32 + 5,
    "10**30": 10**30,
    "10**5000": 10**5000,
    "1.5": 1.5,
    "nan": NAN,
    "inf": float("inf"),
    "1j": 1j,
    "empty text": "",
    "text": "text",
    "NUL": "\0",
    "surrogate": "\ud800",
    "long text": "a" * 5000,
    "JSON array": "[]",
    "bytes": b"bytes",
    "path": Path("absent"),
    "object": object(),
    "function": len,
    "[]": [],
    "[[]]": [[]],
    "[None]": [None],
    "[text]": ["a"],
    "[1.5]": [1.5],
    "[nan]": [NAN],
    "[-1]": [-1],
    "[2**32+5]": [2**32 + 5],
    "[10**30]": [10**30],
    "ragged ids": [[1], [1, 2]],
    "{}": {},
    "{1: 2}": {1: 2},
    "set": {5},
    "huge range": range(10**8),
    "3-D ids": np.zeros((2, 2, 2), int),
    "uint64 array": np.array([2**63], np.uint64),
    "array of ids": np.array([5, 6]),
    "tensor of ids": torch.tensor([5, 6]),
    "nan tensor": torch.tensor(NAN),
    "2-D floats": torch.zeros(2, 2),
    "bool tensor": torch.ones(1, 2, 1, 8).bool(),
    "meta tensor": torch.empty(1, 2, 1, 8, device="meta"),
    "sparse tensor": torch.eye(2).to_sparse(),
    "complex tensor": torch.ones(1, 2).cfloat(),
}
INT64 = {"2**31", "2**32+5"}
NON_NEGATIVE = {"0", "1.5", "10**30"} | INT64
FINITE = {"-1"} | NON_NEGATIVE
TEXT = {"text", "NUL", "long text", "JSON array"}  # valid Unicode, and not empty
ANY_STRING = {"empty text", "surrogate"} | TEXT
STOP_STRINGS = {"None", "[]", "[text]"} | TEXT
IDS = {"0", "array of ids", "tensor of ids"}
NO_IDS = {"[]", "[[]]"}
CHATS = "chat", "stream_chat", "achat", "astream_chat"

# The odd values that each argument must accept. A key is an argument of one function, or else an
# argument's name, which stands for that argument in all other functions.
VALID = {
    **{key: {"None"} for key in ["adapter", "draft_model", "guidance", "revision", "quantize"]},
    **{key: {"None"} for key in ["options", "turn_options", "kv_starts"]},
    **{key: {"None"} for key in ["mask", "sinks", "k_scales", "v_scales"]},
    **{key: {"True"} for key in ["do_sample", "early_stopping", "past_present_share_buffer"]},
    **{key: {"True"} for key in ["enable_ff_tokens", "padded", "prefix_cache", "return_lse"]},
    **{key: {"0"} for key in ["chunk_size", "keep_first", "min_length", "no_repeat_ngram_size"]},
    **{key: {"0"} for key in ["index", "length", "max_new_tokens", "ngram_size"]},
    **{key: {"0"} for key in ["min_p", "top_k", "top_p"]},
    "cache_dir": {"None", "text", "JSON array", "path"},
    "max_disk_bytes": {"None"},
    "row": {"None", "0"},
    "tokens": IDS,
    "Model.append_tokens(tokens)": set(),
    "Model.generate_next_tokens(generators)": {"[]"},
    "keep_index": {"[]"},
    "stop": STOP_STRINGS,
    "data": TEXT - {"JSON array"},  # as a regular expression
    "temperature": NON_NEGATIVE,
    "repetition_penalty": {"0", "1.5"},
    "frequency_penalty": {"-1", "0", "1.5"},
    "presence_penalty": {"-1", "0", "1.5"},
    "diversity_penalty": FINITE,
    "length_penalty": FINITE,
    "logit_bias": {"None", "{}", "{1: 2}", "[]"},  # Arrow gives a map as a list of pairs.
    "random_seed": {"-1", "0"} | INT64,
    "scale": {"None"} | FINITE,
    "messages": {"empty text"} | TEXT,
    "tools": {"None", "[]"},
    "schema": {"None", "{}", "{1: 2}"},  # JSON Schema ignores a keyword that it does not know.
    **{f"Model.{name}(max_new_tokens)": {"None", "0"} for name in CHATS},
    "tool_choice": {"None"},
    "reasoning_effort": {"None"},
    "chat_template_kwargs": {"None", "{}"},
    "Model.chat(parallel_tool_calls)": {"None", "True"},
    "Tokenizer.encode_chat(add_generation_prompt)": {"True"},
    "Model(max_cache_bytes)": {"None"} | INT64,
    "Model.generate_many(prompts)": {"[]", "[text]", "ragged ids"},
    "Model.generate_many(logprobs)": {"None", "0"},
    "Model.generate_many(speculation)": {"None", "{}"},
    "Model.score_many(pairs)": {"[]", "3-D ids"},
    "Engine.create_event_buffer(capacity)": {"0"},  # with which `run` takes no step
    "Request.cancel_turn(turn_id)": {"0"},  # it returns that no such turn was running
    "Request.set_draft_tokens(tokens)": IDS | NO_IDS,
    "RequestOptions.set_max_session_tokens(count)": {"0"},
    "TurnOptions.set_max_generated_tokens(count)": {"0"},
    "TurnOptions.set_min_generated_tokens(count)": {"0"},
    "TurnOptions.set_do_sample(value)": {"True"},
    "TurnOptions.set_temperature(value)": NON_NEGATIVE,
    "TurnOptions.set_top_k(value)": {"0"},
    "TurnOptions.set_top_p(value)": {"0"},
    "TurnOptions.set_repetition_penalty(value)": {"0", "1.5"},
    "TurnOptions.set_no_repeat_ngram_size(value)": {"0"},
    "TurnOptions.set_seed(seed)": {"0"} | INT64,
    "TurnOptions.set_stop_strings(strings)": STOP_STRINGS,
    "TurnOptions.set_active_adapter(name)": {"None"},
    "Adapters.load(name)": ANY_STRING,
    "Config.set_provider_option(key)": ANY_STRING,
    "Generator.set_active_adapter(name)": {"None"},
    "Generator.stream(max_new_tokens)": {"None", "0"},
    "Generator.stop_reason(row)": {"0"},
    "Generator.get_tree_logits(tokens)": {"0"},  # one id, as there is one parent
    "Generator.get_tree_logits(parents)": {"[-1]"},
    "Generator.score(tokens)": IDS | NO_IDS,
    "Generator.save(path)": {"text", "JSON array", "path"},
    "Tokenizer.update_options(skip_special_tokens)": {"True"},
    "Tokenizer.update_options(chat_template_kwargs)": {"None", "empty text"},
    "Tokenizer.encode(text)": {"empty text"} | TEXT,
    "Tokenizer.encode_batch(texts)": {"[]", "[text]"},
    "Tokenizer.decode(tokens)": {"-1", "[-1]"} | IDS | NO_IDS,  # -1 stands for an embedding
    "Tokenizer.decode_batch(tokens)": {"[-1]", "ragged ids"} | IDS - {"0"} | NO_IDS,
    "Tokenizer.to_token_id(token)": {"empty text"} | TEXT,
    "Tokenizer.apply_chat_template(messages)": {"[]", "JSON array"},
    "Tokenizer.apply_chat_template(template_str)": {"None", "empty text"} | TEXT,
    "Tokenizer.apply_chat_template(tools)": {"None", "empty text", "[]", "JSON array"},
    "Tokenizer.apply_chat_template(add_generation_prompt)": {"None", "True"},
    "Tokenizer.apply_chat_template(continue_final_message)": {"True"},
    "TokenizerStream.decode(token)": {"0"},
    "Tensor(array)": {"True", "-1", "1.5", "nan", "inf", "[1.5]", "[nan]", "[-1]", "[2**32+5]"}
    | {"3-D ids", "uint64 array", "nan tensor", "2-D floats", "bool tensor"}
    | IDS
    | NO_IDS
    | INT64,
    "sample(logits)": {"2-D floats"},
    "sample(top_k)": {"0"} | INT64,
    "generate(top_k)": {"0"} | INT64,
    "generate(eos_token_id)": {"None", "set"} | IDS | NO_IDS,
    "trim_kv_cache(n_trim)": {"-1", "0"},
    "MultiModalProcessor.__call__(prompt)": TEXT | {"empty text"},
    "MultiModalProcessor.__call__(images)": {"None"},
    "MultiModalProcessor.__call__(audios)": {"None"},
    "MultiModalProcessor.decode(tokens)": IDS | NO_IDS | {"-1", "[-1]"},
    "PagedCache(dtype)": {"None"},
    "PagedCache(device)": {"None"},
    "decode_attention(window)": {"None"},
    "paged_attention(window)": {"None"},
    "register_execution_provider_library(path)": ANY_STRING,  # nothing is loaded
    "set_log_options(enabled)": {"True"} | ANY_STRING,  # there is no log
    "set_log_callback(callback)": {"None", "function"},
}


def world(model=None):
    """Return one of each public object, in the middle of its work."""
    model = model or talker().load()
    generator = new_generator(model, [5, 6, 7, 8], max_length=50, random_seed=1)
    generator.save("state")
    cache = kvext.PagedCache(1, 2, 8)
    cache[0].update(*torch.ones(2, 1, 2, 3, 8))
    params = kvext.GeneratorParams(model)
    params.set_search_options(random_seed=1)
    tokenizer = kvext.Tokenizer(model)
    adapters = kvext.Adapters(model)
    adapters.load(tiny_adapter("phi3_narrow").folder, "a")
    engine = kvext.Engine(model)
    request = engine.create_request()
    running = engine.create_request()
    turn = kvext.TurnOptions(request)
    turn.set_do_sample(True)  # so that each sampling option shows in a turn's tokens
    turn.set_seed(1)
    turn.set_max_generated_tokens(6)
    buffer = engine.create_event_buffer(9)
    request.cancel_turn(request.begin_turn([5]))
    running.begin_turn([5])
    for _ in range(2):
        engine.run(buffer)
    config = kvext.Config(talker().folder)
    pages = torch.zeros(2, 4, 2, 16, 8)
    return SimpleNamespace(**locals())


def state(w):
    """Return all that public calls show of a world. It is used up by that."""
    from_params = kvext.Generator(w.model, w.params)
    from_params.append_tokens([5])
    from_config = kvext.Model(w.config)
    w.request.begin_turn([6], w.turn)
    events = [
        (event.request is w.request, event.turn_id, event.flags, event.token, event.finish_reason)
        for _ in range(8)
        for event in w.engine.run(w.buffer)
    ]
    # Each of these two raises if the names that are loaded have changed.
    w.adapters.unload("a")
    w.adapters.load(tiny_adapter("phi3_narrow").folder, "b")
    return {
        "generator": (saved(w.generator), w.generator.get_logits().tobytes()),
        "params": (saved(from_params), w.params.get_speculative_options()),
        "config": (
            from_config.device_type,
            kvext.GeneratorParams(from_config).get_search_options(),
        ),
        "engine": (events, w.engine.get_speculative_stats()),
        "tokenizer": w.tokenizer.decode([1, 70]),
        "cache": [x.tolist() for x in w.cache[0].update(*torch.zeros(2, 1, 2, 1, 8))],
        "pages": w.pages.tolist(),
        "files": sorted(Path().iterdir()),
    }


def saved(generator):
    """Return a digest of its tokens, K/V, options, grammar, adapter and random state."""
    generator.save("probe")
    return hashlib.sha256(Path("probe").read_bytes()).hexdigest()


@cache
def with_images():
    """Return a model that takes images, and the path of one."""
    own = with_vision("llava")
    (path := own.folder / "picture.png").write_bytes(file_of(picture()))
    return own.load(), path


def by_keyword(function):
    """Return a function of `*values` as one that takes a single value under any keyword."""
    return wraps(function)(lambda **named: function(*named.values()))


def calls(w):
    """Return each public function and good values for all of its arguments, by its name."""
    g, t, p, x = w.generator, w.tokenizer, w.params, torch.ones(1, 2, 1, 8)
    one, folder = torch.tensor([1]).int(), talker().folder
    pages = {"k_pages": w.pages[0], "v_pages": w.pages[1]}
    sampling = {"temperature": 1.0, "top_k": 3, "top_p": 0.5}
    own = ternary_model.Model(ternary_model.Config(n_layers=1))
    loading = {"device": "cpu", "dtype": "auto", "quantize": None, "max_cache_bytes": None}
    chat = {"messages": "a", "tools": None, "tool_choice": "auto", "schema": None}
    chat |= {"max_new_tokens": 1, "stop": "x", "adapter": (w.adapters, "a")}
    for_prompt = {"parallel_tool_calls": True, "reasoning_effort": None, "chat_template_kwargs": {}}
    seeing, image = with_images()
    processor = seeing.create_multimodal_processor()
    inputs = kvext.NamedTensors()
    inputs["input_ids"] = [[5]]
    no_scales = {"k_scales": None, "v_scales": None}
    attention = {"q": x[:, :, 0], **pages, "page_table": one[None], "kv_lens": one, **no_scales}
    attention |= {"kv_starts": None, "scale": 1.0, "window": 2, "sinks": None, "return_lse": False}
    found = [
        (by_keyword(kvext.Images.open), {"paths": image}),
        (by_keyword(kvext.Images.open_bytes), {"files": image.read_bytes()}),
        (kvext.MultiModalProcessor, {"model": seeing.core}),
        (processor.__call__, {"prompt": "a", "images": None, "audios": None}),
        (processor.decode, {"tokens": [5]}),
        (g.set_inputs, {"inputs": inputs, "row": 0}),
        *[(getattr(w.model, name), chat) for name in CHATS[1:]],
        (w.model.chat, chat | for_prompt),
        (
            t.encode_chat,
            {
                "messages": "a",
                "tools": None,
                "add_generation_prompt": True,
                "reasoning_effort": None,
                "chat_template_kwargs": {},
            },
        ),
        (
            kvext.Model,
            {
                "source": folder,
                **loading,
                "prefix_cache": True,
                "revision": None,
                "cache_dtype": "auto",
                "cache_dir": None,
                "max_disk_bytes": None,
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
        (w.model.generate_next_tokens, {"generators": [g]}),
        (w.model.append_tokens, {"generators": [g], "tokens": [[5]]}),
        (g.rewind_to, {"length": 2, "row": 0}),
        (g.stream, {"max_new_tokens": 1, "stop": "x"}),
        (g.score, {"tokens": [5], "row": 0}),
        (g.get_tree_logits, {"tokens": [5], "parents": [-1], "row": 0}),
        (g.compact, {"keep_index": [0, 2], "row": 0}),
        (g.save, {"path": "saved"}),
        (g.load, {"model": w.model, "path": "state"}),
        (g.set_logits, {"logits": np.zeros(VOCAB)}),
        (g.get_output, {"name": "logits"}),
        (g.get_attention, {"n_queries": 1, "row": 0}),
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
        (ops.append, pages | no_scales | {"k": x[:, :, 0], "v": x[:, :, 0], "slots": one}),
        (ops.compact, pages | no_scales | {"src_slots": one, "dst_slots": one + 1}),
        (ops.decode_attention, attention),
        (ops.paged_attention, attention | {"q_starts": torch.tensor([0, 1]), "mask": None}),
        (kvext.register_execution_provider_library, {"provider": "cpu", "path": "a"}),
        (kvext.unregister_execution_provider_library, {"provider": "cpu"}),
        (kvext.set_log_options, {"enabled": True}),
        (kvext.set_log_callback, {"callback": None}),
    ]
    return {function.__qualname__: (function, good) for function, good in found}


def run(function, arguments):
    result = function(**arguments)
    if isinstance(result, AsyncIterable):
        result = collected(result)
    if inspect.iscoroutine(result):
        return asyncio.run(result)
    return list(result) if isinstance(result, Iterator) else result


async def collected(stream):
    return [piece async for piece in stream]


def is_ours(error):
    """Return whether kvext raised it on purpose, and not some library deep inside a call."""
    if isinstance(error, InputError | kvext.CacheFullError):
        return len(str(error)) < 600
    if isinstance(error, OSError):
        return error.filename is not None
    return isinstance(error, TypeError) and " must " in str(error) and "indices" not in str(error)


@pytest.fixture(autouse=True)
def _offline_and_elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def arguments_by_function():
    return {name: list(good) for name, (_, good) in calls(world()).items()}


def valid_for(name, argument):
    return VALID.get(f"{name}({argument})", VALID.get(argument, set()))


def test_any_wrong_value_is_refused_clearly_and_changes_nothing():
    untouched = state(world())
    faults = []
    for name, arguments in arguments_by_function().items():
        w = world()
        function, good = calls(w)[name]
        for argument in arguments:
            for label in sorted(ODD_VALUES.keys() - valid_for(name, argument)):
                try:
                    run(function, good | {argument: ODD_VALUES[label]})
                except Exception as error:
                    if not is_ours(error):
                        faults.append(f"{name}({argument}={label}): {error!r:.150}")
                else:
                    faults.append(f"{name}({argument}={label}) was accepted")
                    w = world()
                    function, good = calls(w)[name]
        assert_pool_is_sound(w.model)
        changed = [part for part, found in state(w).items() if found != untouched[part]]
        if changed:
            faults.append(f"refused calls of {name} changed {changed}")
    assert not faults, "\n".join(faults)


def test_every_value_that_is_listed_as_valid_is_accepted():
    model = talker().load()
    faults = []
    for name, arguments in arguments_by_function().items():
        cases = {"with good values": {}}
        for argument in arguments:
            for label in sorted(valid_for(name, argument)):
                cases[f"{argument}={label}"] = {argument: ODD_VALUES[label]}
        for described, change in cases.items():
            function, good = calls(world(model))[name]
            try:
                run(function, good | change)
            except Exception as error:
                faults.append(f"{name}({described}): {error!r:.150}")
            if change.get("cache_dir"):  # `save` later uses the same names
                shutil.rmtree(change["cache_dir"])
    assert not faults, "\n".join(faults)


def test_the_sweep_covers_every_public_argument():
    table = calls(world())
    public = [getattr(module, name) for module in (kvext, ops) for name in module.__all__]
    classes = [each for each in public if inspect.isclass(each) and type(each) is type]
    members = [getattr(each, name) for each in classes for name in vars(each) if name[0] != "_"]
    # Users receive objects of these classes, and do not make them. The function needs a GPU.
    apart = (
        kvext.ChatReply,
        kvext.ChatStream,
        kvext.AsyncChatStream,
        kvext.ToolCall,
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
    assert set(options) == {*SEARCH_OPTIONS, *IGNORED_OPTIONS}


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
