"""Penalties and drafts come from counts and an index, so a step does not read the whole row."""

import random
import sys
import tracemalloc
from array import array
from collections import Counter

import numpy as np
import pytest

from kvext.search import ngrams
from kvext.search.ngrams import NgramIndex
from kvext.search.token_counts import TokenCounts
from tests.checkpoints import NO_EOS, VOCAB, generate, new_generator, random_tokens, tiny, variant

PENALTIES = {
    "frequency_penalty": 0.3,
    "presence_penalty": 0.7,
    "repetition_penalty": 1.3,
    "logit_bias": {5: 2.0, 6: -1.0},
}


@pytest.mark.parametrize("size", [1, 2, 4])
def test_an_index_finds_what_a_scan_finds_through_appends_and_rewinds(size, monkeypatch):
    monkeypatch.setattr(ngrams, "_LONGEST_TAIL", 6)
    rng = random.Random(size)
    tokens = array("i")
    index = NgramIndex.empty(size)
    for _ in range(400):
        if rng.random() < 0.2:
            tokens = tokens[: rng.randrange(len(tokens) + 1)]
            index = index.truncated(len(tokens))
        else:
            tokens.extend(rng.choices([-1, 0, 1], k=rng.randrange(12)))
        n = len(tokens)
        index = index.updated(tokens, n)
        ends = [end for end in range(size, n) if tokens[end - size : end] == tokens[n - size :]]
        assert index.all_followers(tokens, n).tolist() == [tokens[end] for end in ends]
        assert index.last_end(tokens, n) == max(ends, default=None)


@pytest.mark.parametrize("ngram_size", [0, 1, 3])
def test_penalties_follow_every_edit(ngram_size):
    """Each token must be the best one once the penalties are worked out from the whole row."""
    rng = random.Random(0)
    options = PENALTIES | {"no_repeat_ngram_size": ngram_size}
    generator = new_generator(tiny("llama").load(), [5, 6], **options, **NO_EOS)
    is_generated = [False, False]
    for _ in range(150):
        edit = rng.randrange(12)
        if edit == 0:
            del is_generated[rng.randrange(1, len(is_generated) + 1) :]
            generator.rewind_to(len(is_generated))
        elif edit == 1:
            appended = rng.choices(range(5, 9), k=rng.choice([1, 40]))
            generator.append_tokens(appended)
            is_generated += [False] * len(appended)
        elif edit == 2:
            generator = generator.fork()
        elif edit == 3 and len(is_generated) > 1:
            generator.compact(range(1, len(is_generated)))
            del is_generated[0]
        tokens = generator.get_sequence(0).tolist()
        scores = np.array([rng.gauss(0, 1) + 4 * (5 <= id < 12) for id in range(VOCAB)], np.float32)
        generator.set_logits(scores)
        counts = Counter(token for token, own in zip(tokens, is_generated, strict=True) if own)
        for id in range(VOCAB):
            scores[id] += PENALTIES["logit_bias"].get(id, 0)
            scores[id] -= 0.7 * (id in counts) + 0.3 * counts[id]
            if id in tokens:
                scores[id] *= 1 / 1.3 if scores[id] > 0 else 1.3
        context = tokens[len(tokens) - ngram_size + 1 :]
        for start in range(len(tokens) - ngram_size + 1 if ngram_size else 0):
            if tokens[start : start + ngram_size - 1] == context:
                scores[tokens[start + ngram_size - 1]] = -np.inf
        scores[2] = -np.inf  # min_length bans the stop id.
        assert generate(generator, 1)[-1] == scores.argmax()
        is_generated.append(True)


def lines_run(call):
    """Count the lines of Python that the call runs. Unlike its time, this has no noise."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("drafter", [None, "ngram_size", "draft_model"])
def test_a_step_does_no_more_python_after_a_long_prompt(drafter, monkeypatch):
    model = tiny("llama").load()
    speculation = {"ngram_size": 1, "draft_model": model}
    speculation = {drafter: speculation[drafter]} if drafter else None
    options = PENALTIES | {"no_repeat_ngram_size": 3}
    work = []
    for length in 300, 3000:
        generator = new_generator(model, random_tokens(length), speculation, **options, **NO_EOS)
        generate(generator, 3)
        with monkeypatch.context() as patch:
            patch.setattr(TokenCounts, "of", None)  # which would count the whole row again
            work.append(lines_run(lambda: generate(generator, 24)))  # noqa: B023
    assert work[1] < 1.3 * work[0]


def test_a_step_makes_no_python_object_for_each_distinct_id():
    model = variant("llama", {"vocab_size": 4000}).load()
    peaks = []
    for prompt in [300] * 3000, list(range(300, 3300)):
        generator = new_generator(model, prompt, no_repeat_ngram_size=1, **NO_EOS)
        generate(generator, 3)
        tracemalloc.start()
        generator.generate_next_token()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # A list takes 40 bytes for each id, in addition to the arrays that hold them.
    assert peaks[1] - peaks[0] < 40 * 3000
