"""Pages on disk serve every kind of model and front, and only the K/V that they really hold."""

import gc
import os
import shutil
import threading
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch

import kvext
from kvext.cli.main import main
from kvext.disk import identity
from kvext.loading.description import read_architecture
from tests.adapters import tiny_adapter
from tests.checkpoints import (
    NO_EOS,
    RECIPES,
    THRESHOLD,
    assert_close,
    generate,
    mean_kl,
    new_generator,
    random_tokens,
    talker,
    tiny,
)
from tests.disk.folders import N_LEFT, PROMPT, ask, n_computed, page_files, query, size_of
from tests.dropin.exports import exported
from tests.editing import images
from tests.editing.faults import assert_pool_is_sound
from tests.editing.test_overflow import LOUD, QUIET, loud
from tests.loading.gguf_files import write_gguf
from tests.server.serving import served

FAMILIES = ["llama", "gemma3", "phi3_4k", "lfm2", "qwen3_5"]


@pytest.mark.parametrize("name", FAMILIES)
def test_another_question_on_a_document_resumes_exactly_as_in_memory(name, each_device, tmp_path):
    checkpoint, document = tiny(name), random_tokens(1000 if each_device == "cpu" else 300)
    first, second = document + random_tokens(40, seed=1), document + random_tokens(30, seed=2)
    writer = checkpoint.load(each_device, cache_dir=tmp_path)
    in_memory = checkpoint.load(each_device)
    for model in writer, in_memory:
        ask(model, first)
    writer.flush_cache()
    reader = checkpoint.load(each_device, cache_dir=tmp_path)
    logits, count = ask(reader, second)
    is_recurrent = name in ("lfm2", "qwen3_5")
    assert count - 30 < (256 if is_recurrent else 16)
    np.testing.assert_array_equal(logits, ask(in_memory, second)[0])
    assert_close(logits, checkpoint.logits(second))
    assert_pool_is_sound(reader)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_same_prompt_again_runs_only_its_last_page(name, tmp_path):
    assert [n_computed(tmp_path, checkpoint=tiny(name)) for _ in range(2)] == [200, N_LEFT]


@pytest.mark.parametrize("more", [{}, {"cache_dtype": "int8"}, {"quantize": "int8"}], ids=str)
def test_each_precision_is_exact_and_has_pages_of_its_own(more, tmp_path):
    checkpoint = tiny("qwen3_wide")
    n_computed(tmp_path, checkpoint=checkpoint)
    writer = checkpoint.load(dtype="auto", cache_dir=tmp_path, **more)
    assert ask(writer)[1] == 200
    writer.flush_cache()
    logits, count = ask(checkpoint.load(dtype="auto", cache_dir=tmp_path, **more))
    assert count == N_LEFT
    np.testing.assert_array_equal(logits, ask(writer)[0])


def test_generated_tokens_are_kept_without_a_snapshot_for_each_page(tmp_path):
    checkpoint = tiny("qwen3_5")
    model = checkpoint.load(cache_dir=tmp_path)
    tokens = generate(new_generator(model, PROMPT, **NO_EOS), 100)
    model.flush_cache()
    rows = model.core.runtime.rows
    n_snapshots = 2  # where the prompt's last page starts, and after 256 tokens
    n_pages = 299 // 16 + n_snapshots * rows.snapshot_pages
    assert query(tmp_path, "SELECT count(*) FROM pages") == [(n_pages,)]
    assert n_computed(tmp_path, tokens, checkpoint) == 300 - 256


def test_a_prefix_may_lie_partly_in_memory_and_in_a_pool_with_no_room_to_spare(tmp_path):
    n_computed(tmp_path)
    page_bytes = tiny("llama").load().core.runtime.storage.page_bytes
    model = tiny("llama").load(cache_dir=tmp_path, max_cache_bytes=13 * page_bytes)
    ask(model, PROMPT[:100])
    ask(model, random_tokens(100, seed=1))
    logits, count = ask(model)
    assert count == N_LEFT
    assert_close(logits, tiny("llama").logits(PROMPT))
    with new_generator(model, random_tokens(100, seed=1)), pytest.raises(kvext.CacheFullError):
        ask(model)
    assert_pool_is_sound(model)


def test_a_page_of_one_rope_regime_never_serves_the_other(tmp_path):
    checkpoint = tiny("phi3_narrow")
    prompts = [PROMPT[:THRESHOLD], PROMPT] * 2
    counts = [n_computed(tmp_path, tokens, checkpoint) for tokens in prompts]
    assert counts == [THRESHOLD, 200, THRESHOLD % 16 or 1, N_LEFT]


def test_pages_from_before_and_after_a_layer_is_widened_are_kept_apart(tmp_path):
    checkpoint, quiet = loud(), QUIET[:200]
    overflowing = [*QUIET[:100], LOUD, *QUIET[100:199]]
    counts = []
    for _ in range(2):
        model = checkpoint.load(dtype="auto", cache_dir=tmp_path)
        for tokens in quiet, overflowing:
            logits, count = ask(model, tokens)
            assert mean_kl([checkpoint.logits(tokens)], [logits]) < 1e-4
            counts.append(count)
            model.flush_cache()
    n_until_widened = 200 - 96  # Each model starts narrow, and so runs into the overflow.
    assert counts == [200, n_until_widened + 200, N_LEFT, n_until_widened + N_LEFT]


def test_an_adapter_has_pages_of_its_own_down_to_one_weight(tmp_path):
    adapter, changed = tiny_adapter("llama").folder, tmp_path / "changed"
    shutil.copytree(adapter, changed)
    change_one_weight(changed / "adapter_model.safetensors", "lora_B")

    def run(folder):
        model = tiny("llama").load(cache_dir=tmp_path)
        adapters, generator = kvext.Adapters(model), new_generator(model)
        adapters.load(folder, "the same name")
        generator.set_active_adapter(adapters, "the same name")
        generator.append_tokens(PROMPT)
        assert_close(generator.get_logits()[0, 0], tiny_adapter("llama").logits(PROMPT))
        model.flush_cache()
        return model.cache_stats().computed_tokens

    assert [n_computed(tmp_path), run(adapter), run(changed), run(adapter)] == [200] * 3 + [N_LEFT]


@pytest.mark.parametrize("name", images.KINDS)
def test_an_image_is_found_by_its_content(name, tmp_path):
    checkpoint = images.seeing(name)

    def run(seed):
        tokens = images.question(images.random_image(6, 8, seed), n_after=20)
        model = checkpoint.load(cache_dir=tmp_path)
        images.append(generator := new_generator(model), tokens)
        assert_close(generator.get_logits()[0, 0], images.all_logits(checkpoint, tokens)[-1])
        model.flush_cache()
        return model.cache_stats().computed_tokens

    assert [run(0), run(1), run(0)] == [73, 73, 73 - 64]


def test_kv_that_does_not_follow_from_its_tokens_is_never_written(tmp_path):
    plain = new_generator(tiny("llama").load(), PROMPT[:100])
    plain.save(tmp_path / "state")
    model = tiny("llama").load(cache_dir=tmp_path)
    loaded = kvext.Generator.load(model, tmp_path / "state")
    embedded = new_generator(model, [5])
    embedded.append_embeddings(np.ones((2, 48)))
    compacted = new_generator(model, random_tokens(15, seed=1))
    compacted.compact([0, *range(5, 15)])
    for generator in loaded, embedded, compacted:
        generator.append_tokens(PROMPT[100:])
        generator.get_logits()
    model.flush_cache()
    assert not page_files(tmp_path)


def change_one_weight(path, part_of_name):
    """Move one weight by the least step, and another the other way, so that a sum is the same."""
    tensors = safetensors.torch.load(path.read_bytes())
    bits = next(each for name, each in tensors.items() if part_of_name in name).view(torch.int32)
    bits.view(-1)[3] += 1
    bits.view(-1)[5] -= 1
    before = path.stat()
    with path.open("r+b") as file:  # in place, and with its time set back
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_fine_tune_that_the_sampled_fingerprint_misses_is_another_model(tmp_path):
    copy = tiny("llama").edited(tmp_path / "model")
    assert [n_computed(tmp_path), n_computed(tmp_path, checkpoint=copy)] == [200, N_LEFT]
    change_one_weight(copy.folder / "model.safetensors", "embed_tokens")
    assert copy.load().core.fingerprint == tiny("llama").load().core.fingerprint
    assert n_computed(tmp_path, checkpoint=copy) == 200


@pytest.mark.parametrize(
    "change",
    [{"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}, {"rms_norm_eps": 0.1}],
)
def test_the_same_weights_under_another_config_are_another_model(change, tmp_path):
    n_computed(tmp_path)
    assert (
        ask(tiny("llama").edited(tmp_path / "model", **change).load(cache_dir=tmp_path))[1] == 200
    )


def test_weights_that_change_while_they_load_match_nothing(tmp_path, monkeypatch):
    copy, load = tiny("llama").edited(tmp_path / "model"), kvext.core.load_weights

    def load_and_change(*arguments):
        weights = load(*arguments)
        change_one_weight(copy.folder / "model.safetensors", "embed_tokens")
        return weights

    with monkeypatch.context() as patch:
        patch.setattr(kvext.core, "load_weights", load_and_change)
        n_computed(tmp_path, checkpoint=copy)
    assert n_computed(tmp_path, checkpoint=copy) == 200


def _weights_of(kind, folder):
    """Return a model's source, and its last file of weights."""
    if kind == "gguf":
        folder.mkdir()
        write_gguf(path := folder / "model.gguf", "llama")
        return path, path
    checkpoint = exported("llama") if kind == "export" else tiny("llama", shard_size="40KB")
    shutil.copytree(checkpoint.folder, folder)
    return folder, max(folder.glob("*.data" if kind == "export" else "*.safetensors"))


@pytest.mark.parametrize("kind", ["shards", "gguf", pytest.param("export", marks=pytest.mark.slow)])
def test_every_byte_of_a_checkpoint_is_hashed_and_only_once(kind, tmp_path, monkeypatch):
    source, weights = _weights_of(kind, tmp_path / "model")
    hashed, file_digest = [], identity.hashlib.file_digest
    monkeypatch.setattr(identity, "_SETTLING_NS", 0)
    monkeypatch.setattr(identity, "_COARSE_SETTLING_NS", 0)
    monkeypatch.setattr(
        identity.hashlib, "file_digest", lambda *a: hashed.append(a[0].name) or file_digest(*a)
    )

    def run():
        hashed.clear()
        model = kvext.Model(source, "cpu", cache_dir=tmp_path)
        count = ask(model)[1]
        model.flush_cache()
        return count

    assert (run(), str(weights) in hashed) == (200, True)
    assert (run(), hashed) == (N_LEFT, [])
    contents = bytearray(weights.read_bytes())
    contents[-64] ^= 1
    weights.write_bytes(contents)
    assert (run(), hashed) == (200, [str(weights)])


def test_the_hash_of_a_file_that_has_only_just_changed_is_not_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SETTLING_NS", 10**18)
    monkeypatch.setattr(identity, "_COARSE_SETTLING_NS", 10**18)
    assert [n_computed(tmp_path) for _ in range(2)] == [200, N_LEFT]
    assert not query(tmp_path, "SELECT * FROM digests")


@pytest.mark.slow
def test_every_familys_architecture_has_one_hash_of_its_own():
    def digest(name):
        return identity.digest_of(read_architecture(kvext.Config(tiny(name).folder).description))

    digests = list(map(digest, RECIPES))
    assert digests == list(map(digest, RECIPES))
    assert len(set(digests)) == len(RECIPES)


def test_every_front_reads_and_writes(tmp_path):
    def by_engine(model, text):
        engine = kvext.Engine(model)
        request = engine.create_request()
        request.begin_turn(kvext.Tokenizer(model).encode(text), _one_token(request))
        events = engine.create_event_buffer(4)
        while engine.has_pending_requests():
            engine.run(events)

    fronts = [
        lambda model, text: model.chat(text, max_new_tokens=1),
        lambda model, text: list(model.generate_many([text], 1)),
        lambda model, text: list(model.score_many([(text, "x")])),
        by_engine,
    ]
    for number, front in enumerate(fronts):
        counts = []
        for _ in range(2):
            model = talker().load(cache_dir=tmp_path)
            front(model, str(number) * 200)
            model.flush_cache()
            counts.append(model.cache_stats().computed_tokens)
        assert counts[0] >= 200 > 18 > counts[1], number


def test_the_server_shares_pages_with_other_fronts_only_without_a_key_or_a_salt(tmp_path):
    def n_cached(*flags, **fields):
        with served(talker().folder, f"--cache-dir={tmp_path}", *flags) as server:
            body = {"prompt": PROMPT, "max_tokens": 1, **fields}
            response = server.http.post("/v1/completions", json=body, headers={"x-api-key": "a"})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    n_computed(tmp_path, checkpoint=talker())
    assert n_cached() == len(PROMPT) - N_LEFT
    assert n_cached(cache_salt="x") == n_cached("--api-key=a") == 0


def _one_token(request):
    options = kvext.TurnOptions(request)
    options.set_max_generated_tokens(1)
    return options


def test_the_command_line_takes_the_folder_and_its_limit(tmp_path, capsys):
    folder = str(talker().folder)
    command = ["generate", folder, "a" * 2000, "--max-new-tokens=1", f"--cache-dir={tmp_path}"]
    assert main([*command, "--max-disk-bytes=100000"]) == 0
    kvext.disk.writer._flush_all()
    assert 50_000 < size_of(tmp_path) <= 100_000
    for command in ["generate", folder, "a"], ["chat", folder], ["serve", folder, "--port=0"]:
        assert main([*command, "--max-disk-bytes=100000"]) == 1
        assert "--max-disk-bytes is 100000, but there is no --cache-dir" in capsys.readouterr().err


def test_bad_arguments_are_refused_by_name_before_anything_is_created(tmp_path):
    (tmp_path / "file").touch()
    cache_dir = tmp_path / "cache"
    for arguments, message in [
        ({"cache_dir": tmp_path / "file"}, "cache_dir is .* not a folder"),
        ({"cache_dir": ""}, "cache_dir is ''"),
        ({"cache_dir": 5}, "cache_dir must be"),
        ({"cache_dir": cache_dir, "prefix_cache": False}, "needs prefix_cache=True"),
        ({"cache_dir": cache_dir, "max_disk_bytes": 1000}, "max_disk_bytes is 1000.*65536"),
        ({"max_disk_bytes": 1 << 20}, "there is no cache_dir"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            tiny("llama").load(**arguments)
    assert not cache_dir.exists()


def test_it_is_off_unless_asked_for():
    model = tiny("llama").load()
    ask(model)
    model.flush_cache()
    assert (model.core.disk, model.cache_stats().disk_bytes) == (None, 0)


def test_a_dropped_model_ends_its_writer(tmp_path):
    before = set(threading.enumerate())
    model = tiny("llama").load(cache_dir=tmp_path)
    [thread] = [each for each in set(threading.enumerate()) - before if each.name == "kvext-disk"]
    ask(model)
    runtime = weakref.ref(model.core.runtime)
    del model
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()
    assert runtime() is None
    assert n_computed(tmp_path) == N_LEFT
