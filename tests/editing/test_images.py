"""Rows with images, against transformers, through every edit."""

import json
import math
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import safetensors
import torch
from hypothesis import strategies as st
from hypothesis.stateful import rule

import kvext
from kvext.errors import InputError
from kvext.generator import append_with_images
from kvext.ops import prefill
from kvext.saving import state_file
from kvext.scheduling.prompts import new_job
from kvext.scheduling.scheduler import Scheduler
from tests.checkpoints import (
    NO_EOS,
    PAGE_BYTES,
    THRESHOLD,
    assert_close,
    generate,
    new_generator,
    random_tokens,
)
from tests.editing import images
from tests.editing.images import KINDS, Cell, append, cells, question, random_image, seeing, visible
from tests.editing.machine import FAULTS, KEEP_FIRST, MAX_LENGTH, ROWS, SEEDS, Edits, edit_at_random
from tests.editing.oracle import OracleRow

each_kind = pytest.mark.parametrize("name", KINDS)
CAT = random_image(5, 8)
DOG = random_image(5, 8, seed=1)


def started(model, tokens, **options):
    generator = new_generator(model, **NO_EOS | options)
    append(generator, tokens)
    return generator


def assert_exact(checkpoint, generator, *rows):
    expected = [images.logits(checkpoint, tokens) for tokens in rows]
    assert_close(generator.get_logits()[:, 0], expected)


def n_computed(model):
    return model.cache_stats().computed_tokens


class ImageEdits(Edits):
    """Adds images to the random edits. The oracle's rows hold a `Cell` for each of their tokens."""

    def expected(self, row):
        return torch.from_numpy(images.logits(self.checkpoint, row.tokens))

    def shown(self, row):
        return visible(row.tokens)

    @rule()
    def reset(self):
        self.generator.reset()
        self.rows[:] = [OracleRow(threshold=math.inf) for _ in range(2)]
        for row in 0, 1:
            self.append_image(row, (5, 7), (row, 2), 0, None)

    @rule(
        row=ROWS,
        grid=st.sampled_from([(1, 1), (3, 2), (2, 9), (5, 7)]),
        around=st.sampled_from([(0, 0), (1, 2), (14, 0), (0, 17)]),
        seed=SEEDS,
        fault=FAULTS,
    )
    def append_image(self, row, grid, around, seed, fault):
        tokens = question(random_image(*grid, seed), *around)
        self.attempt(partial(append, self.generator, tokens, row), fault)
        self.extend(self.rows[row], tokens)

    def extend(self, row, tokens):
        if len(row.kept) + len(tokens) > MAX_LENGTH:
            n_last = max(MAX_LENGTH // 2 - len(tokens), 0)
            while n_last and isinstance(first := row.tokens[-n_last], Cell) and first.index:
                n_last -= 1
            row.slide(KEEP_FIRST, n_last)
        row.extend(tokens)

    @rule(row=ROWS)
    def search_beams(self, row):
        if 0 < len(tokens := self.rows[row].tokens) < MAX_LENGTH:
            beams = started(self.model, question(DOG), num_beams=2)
            beams.rewind_to(len(tokens) // 2 + 1)
            kept = question(DOG)[: len(tokens) // 2 + 1]
            generate(beams, 3)
            beams.append_tokens([5])
            kept += beams.get_sequence(0)[len(kept) :].tolist()
            assert_close(beams.get_logits()[0, 0], images.logits(self.checkpoint, kept))


@each_kind
@pytest.mark.slow
def test_random_edits_with_images_match_transformers(name, each_device):
    n_examples = 5 if each_device == "cpu" else 1
    edit_at_random(each_device, n_examples, seeing(name), machine=ImageEdits)


@pytest.mark.parametrize("name", [*KINDS, "granite", "gemma4_wide", "gemma4_unified"])
def test_every_tokens_logits_match_whatever_the_chunk_size(name):
    checkpoint = seeing(name)
    model = checkpoint.load(prefix_cache=False)
    tokens = question(CAT) + cells(random_image(4, 3), -2) + question(random_image(1, 2), 0)
    expected = images.all_logits(checkpoint, tokens)
    for chunk_size in 1, 19, 512:
        generator = started(model, tokens, chunk_size=chunk_size)
        assert generator.get_sequence(0).tolist() == visible(tokens)
        assert_close(generator.get_logits()[0, 0], expected[-1])
        assert_close(generator.get_output("logits")[0], expected)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5"])
def test_each_build_computes_long_and_short_images(name, device, monkeypatch):
    """On CUDA, the long one's queries go to SDPA in several pieces, and the short one's do not."""
    monkeypatch.setattr(prefill, "_LARGEST_MASK", 1000)
    checkpoint = seeing(name)
    first = question(CAT)
    second = question(random_image(3, 4), 1, 1)
    generator = started(checkpoint.load(device), first)
    assert_exact(checkpoint, generator, first)
    append(generator, second)
    assert_exact(checkpoint, generator, first + second)


def test_only_gemma_4s_local_layers_see_ahead_even_if_no_row_outgrows_their_window(tmp_path):
    """They then share their pages with the global layers."""
    checkpoint = seeing("gemma4").edited(tmp_path, max_position_embeddings=9)
    tokens = question(random_image(2, 3), 1, 1)
    generator = started(checkpoint.load(), tokens, min_length=0)
    assert_exact(checkpoint, generator, tokens)


def test_a_later_question_in_a_recurrent_model_resumes_at_the_page_where_the_image_ends():
    model = seeing("qwen3_5").load()
    started(model, question(CAT, 10, 100)).close()
    before = n_computed(model)
    started(model, question(CAT, 10, 30, seed=1))
    assert n_computed(model) - before == 2 + 30


@each_kind
def test_a_rewind_into_an_image_is_a_fresh_pass_over_what_is_left(name):
    checkpoint = seeing(name)
    tokens = question(CAT)
    whole = started(checkpoint.load(), tokens)
    for length in 45, 44, 32, 16, 8, 6, 5:
        generator = whole.fork()
        generator.rewind_to(length)
        assert_exact(checkpoint, generator, tokens[:length])
        generator.append_tokens([7, 8])
        assert_exact(checkpoint, generator, [*tokens[:length], 7, 8])
    assert_exact(checkpoint, whole, tokens)


@each_kind
def test_a_slide_keeps_the_start_of_an_image_but_never_its_end_alone(name):
    checkpoint = seeing(name)
    tokens = question(CAT, 2) + question(DOG)
    options = {"context_overflow": "slide", "max_length": 100, "keep_first": 20}
    generator = started(checkpoint.load(), tokens, **options)
    generator.append_tokens(random_tokens(10))
    kept = tokens[:20] + tokens[-6:] + random_tokens(10)
    assert generator.get_sequence(0).tolist() == visible(kept)
    assert_exact(checkpoint, generator, kept)


@each_kind
def test_the_same_image_is_not_computed_again_and_another_never_matches(name):
    checkpoint = seeing(name)
    model = checkpoint.load()
    started(model, question(CAT, 8, 40)).close()
    transposed = replace(CAT, grid=(8, 5))
    for image, n_reused in (CAT, 48), (DOG, 0), (transposed, 0 if name == "qwen3_5" else 48):
        tokens = question(
            replace(image, vectors=image.vectors.clone()), 8, 20, seed=n_computed(model)
        )
        before = n_computed(model)
        generator = started(model, tokens)
        assert n_computed(model) - before == len(tokens) - n_reused
        assert_exact(checkpoint, generator, tokens)


@each_kind
def test_a_scheduler_computes_an_image_once_for_the_prompts_that_have_it(name):
    checkpoint = seeing(name)
    model = checkpoint.load(prefix_cache=False)
    core = model.core
    options = replace(core.defaults, max_new_tokens=1, n_logprobs=0)
    prompts = [question(image, 20, seed=n) for n, image in enumerate([CAT, DOG, DOG, CAT])]
    jobs = [new_job(core, options, visible(x), 0, images=images.images_in(x)) for x in prompts]
    scheduler = Scheduler(core.runtime, 4, 24, streams=True)
    scheduler.add(jobs)
    while len(scheduler):
        scheduler.step()
    for job, tokens in zip(jobs, prompts, strict=True):
        expected = torch.from_numpy(images.logits(checkpoint, tokens)).log_softmax(0).numpy()
        assert_close(job.logprobs[0].logprob, expected[job.logprobs[0].token])
    # A row does not wait for the last few tokens of a prefix, if they are less than a page.
    assert n_computed(model) <= 20 + 2 * 40 + 4 * 6 + 2 * 15


def test_rows_that_differ_only_in_their_image_do_not_run_as_one(checkpoint):
    generator = new_generator(checkpoint.load(), batch_size=2)
    rows = [question(CAT, n_after=0), question(DOG, n_after=0)]
    for row, tokens in enumerate(rows):
        append(generator, tokens, row)
    generator.append_tokens([[7], [7]])
    assert_exact(checkpoint, generator, *([*tokens, 7] for tokens in rows))


def test_an_image_is_computed_again_on_each_side_of_the_rope_threshold(checkpoint, model):
    tokens = question(random_image(5, 6), n_after=THRESHOLD - 36)
    generator = started(model, tokens)
    tokens += generate(generator, 3)[-3:]
    assert_exact(checkpoint, generator, tokens)
    generator.rewind_to(THRESHOLD)
    assert_exact(checkpoint, generator, tokens[:THRESHOLD])


def test_an_image_that_does_not_fit_in_the_pool_changes_nothing(checkpoint):
    model = checkpoint.load(max_cache_bytes=4 * PAGE_BYTES)
    tokens = question(CAT)
    generator = started(model, tokens)
    with pytest.raises(kvext.CacheFullError):
        append(generator, question(DOG))
    generator.append_tokens(random_tokens(10))
    assert_exact(checkpoint, generator, tokens + random_tokens(10))


def test_a_compaction_may_drop_some_of_a_causal_images_tokens(checkpoint, tmp_path):
    """Past the threshold, the kept tokens run again at their positions, so their vectors show."""
    model = checkpoint.load()
    ids = random_tokens(THRESHOLD + 1)
    vectors = checkpoint.reference.model.embed_tokens.weight.detach()[ids[4:34]]
    generator = started(model, ids[:4] + cells(replace(CAT, vectors=vectors)) + ids[34:-1])
    oracle = OracleRow()
    oracle.extend(ids[:-1])
    for kept in [0, 1, 6, 7, 8, 20, *range(30, THRESHOLD)], [0, 3, 4, 5, 7, 15]:
        generator.compact(kept)
        oracle.compact(kept)
    generator.save(tmp_path / "state")
    oracle.extend(ids[-1:])
    for each in generator, kvext.Generator.load(model, tmp_path / "state"):
        each.append_tokens(ids[-1:])
        assert_close(each.get_logits()[0, 0], oracle.logits(checkpoint.reference).numpy())


def test_a_row_whose_image_is_not_causal_refuses_compaction(tmp_path):
    model = seeing("gemma3").edited(tmp_path, sliding_window=8192).load()
    with pytest.raises(InputError, match="cannot compact: the row has an image"):
        started(model, question(CAT)).compact([0, 1, 9])


@pytest.mark.parametrize("name", [*KINDS, "gemma2", "gemma4_wide"])
def test_appended_embeddings_get_a_warning_if_an_images_rows_would_be_wrong(name):
    generator = new_generator(seeing(name).load())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generator.append_embeddings(CAT.vectors)
    expected = [True] if name in ("gemma3", "gemma4", "qwen3_5") else []
    assert ["set_inputs" in str(each.message) for each in caught] == expected


@pytest.mark.parametrize(
    ("tokens", "given", "message"),
    [
        ([], (), "tokens is empty"),
        ([3] * 40, ((1, CAT),), "image 0 takes the tokens from 1 up to 41"),
        ([3] * 90, ((0, CAT), (39, DOG)), "image 1 .* between 40 and 90"),
        ([-1] * 41, ((0, CAT),), r"tokens\[40\] is -1, but no image is there"),
        ([3] * 40, ((0, replace(CAT, grid=None)),), "the grid None"),
        ([3] * 40, ((0, replace(CAT, grid=(5, 7))),), r"the grid \(5, 7\)"),
        ([3] * 40, ((0, replace(CAT, digest=b"cat")),), "a digest of 3 bytes"),
        ([3] * 40, ((0, replace(CAT, vectors=CAT.vectors[:, 1:])),), r"float32 \[n, 48\]"),
        ([3] * 40, ((0, replace(CAT, vectors=CAT.vectors / 0)),), "must be finite"),
    ],
)
def test_images_that_do_not_fit_the_ids_or_the_model_are_refused(tokens, given, message):
    generator = new_generator(seeing("qwen3_5").load(), [5])
    with pytest.raises(InputError, match=message):
        append_with_images(generator, tokens, given)
    assert generator.get_sequence(0).tolist() == [5]


def test_a_prompt_with_images_cannot_be_scored(checkpoint):
    core = checkpoint.load().core
    with pytest.raises(InputError, match="cannot score a prompt that has images"):
        new_job(core, core.defaults, [3] * 40, 0, scores_prompt=True, images=((0, CAT),))


def _version(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()["version"]


def _rewrite(path, change):
    """Change a saved file's state and tensors, and give it the right checksum."""
    with state_file.opened(path) as (state, streamed):
        tensors = {name: each.whole() for name, each in streamed.items()}
    change(state, tensors)
    with path.open("wb") as file:
        state_file.write(file, state, {k: state_file.Streamed.of(v) for k, v in tensors.items()})


def test_a_file_tells_placeholders_from_embeddings_and_padding(checkpoint, tmp_path):
    model = checkpoint.load()
    path = tmp_path / "state"
    generator = new_generator(model, [[0, 0, 5], [3, 4, 5]], batch_size=2)
    generator.save(path)
    assert _version(path) == "3"
    generator.append_embeddings(DOG.vectors[:2], row=0)
    small = random_image(2, 3)
    tokens = [*cells(small, -1), 9, *cells(small, -2), *cells(small, 77)]
    for row in 0, 1:
        append(generator, tokens, row)
    generator.save(path)
    assert _version(path) == "4"
    with safetensors.safe_open(path, "pt") as file:
        assert [name for name in file.keys() if "image" in name] == ["image.0"]  # noqa: SIM118
    loaded = kvext.Generator.load(model, path)
    assert loaded.get_sequence(0).tolist() == [0, 0, 5, -1, -1, *visible(tokens)]
    more = random_tokens(THRESHOLD)
    loaded.append_tokens([more, more])
    rows = [5, *cells(DOG)[:2], *tokens, *more], [3, 4, 5, *tokens, *more]
    assert_exact(checkpoint, loaded, *rows)


def test_a_files_vectors_never_stand_in_for_another_callers_image(checkpoint, tmp_path):
    model = checkpoint.load()
    path = tmp_path / "state"
    started(checkpoint.load(), question(CAT)).save(path)

    def swap(state, tensors):
        tensors["image.0"] = DOG.vectors

    _rewrite(path, swap)
    loaded = kvext.Generator.load(model, path)
    for row in loaded.search.jobs[0].rows():
        model.core.runtime.rows.pause(row)  # It now computes its own K/V, which is then indexed.
    loaded.append_tokens([7])
    assert_exact(checkpoint, loaded, [*question(DOG), 7])
    assert_exact(checkpoint, started(model, question(CAT)), question(CAT))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("0.0.spans", [5, 40, 0], "4 entries for each span"),
        ("0.0.spans", [5, 40, 1, 0], "span 0 of 0.0 fits no"),
        ("0.0.spans", [5, 39, 0, 1], "span 0 of 0.0 fits no"),
        ("0.0.spans", [4, 40, 0, 0], "span 0 of 0.0 fits no"),
        ("0.0.spans", [5, 40, 0, 0, 44, 1, 0, 0], "span 1 of 0.0 fits no"),
        ("0.0.spans", [5, 40, 0, 0, 51, 1, 0, 0], "span 1 of 0.0 fits no"),
        ("0.0.placeholders", [-1], r"placeholders is .* must be .* \[40\]"),
        ("images", [{"grid": [5, 7]}], r"image.0 has the grid \(5, 7\)"),
        ("images", [{"grid": [5, 8]}] * 2, "image.1 is missing"),
        ("image_settings", {}, "the settings for images differ"),
    ],
)
def test_a_file_whose_images_do_not_fit_is_refused(name, values, message, tmp_path):
    model = seeing("qwen3_5").load()
    path = tmp_path / "state"
    started(model, question(CAT)).save(path)

    def change(state, tensors):
        if name in state:
            state[name] = values
        else:
            tensors[name] = torch.tensor(values, dtype=torch.int32)

    _rewrite(path, change)
    with pytest.raises(InputError, match=message):
        kvext.Generator.load(model, path)


def test_a_version_4_file_opens_whole():
    """It has a whole image and one that was cut, on version 3's model. Never write it again."""
    folder = Path(__file__).with_name("version4")
    model = kvext.Model(folder.with_name("version3"), "cpu", "float32")
    expected = json.loads((folder / "expected.json").read_text())
    generator = kvext.Generator.load(model, folder / "state.safetensors")
    assert generator.get_sequence(0).tolist() == expected["saved"]
    assert generate(generator, 6) == expected["continued"]
    assert n_computed(model) == 5  # The first token's logits were saved.
    generator.rewind_to(expected["rewound_to"])
    assert_close(generator.get_logits()[0, 0], expected["logits"])
