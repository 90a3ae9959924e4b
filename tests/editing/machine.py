"""Generators of two rows, edited at random near the rope threshold, while faults strike."""

import gc
import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import kvext
from tests.checkpoints import (
    EOS,
    NO_EOS,
    TOLERANCE,
    assert_close,
    generate,
    new_folder,
    new_generator,
    random_tokens,
    tiny,
)
from tests.checkpoints import THRESHOLD as T
from tests.editing.faults import ERRORS, assert_pool_is_sound, fails, full_pool
from tests.editing.oracle import OracleRow
from tests.editing.trees import path_to, random_tree

MAX_LENGTH, KEEP_FIRST = 70, 3
ROWS, SEEDS = st.integers(0, 1), st.integers(0, 2)
STAGES = st.integers(0, 1000).map(lambda n: int(1.007 ** (n * 389 % 1000)))
FAULTS = st.none() | st.tuples(STAGES, st.sampled_from(ERRORS))


class Subject(NamedTuple):
    generator: kvext.Generator
    rows: list[OracleRow]

    def visible(self):
        return [self.generator.get_sequence(row).tolist() for row in (0, 1)]


class Edits(RuleBasedStateMachine):
    def __init__(self, checkpoint, model, draft_model, compacts):
        super().__init__()
        self.checkpoint, self.model, self.compacts = checkpoint, model, compacts
        self.speculations = [{}, {"ngram_size": 1}, {"draft_model": draft_model}]
        self.subjects = []  # the last is the one that is edited
        self.untaken = 0, []  # a row, and the rest of a branch of the last tree on it

    @property
    def generator(self):
        return self.subjects[-1].generator

    @property
    def rows(self):
        return self.subjects[-1].rows

    def expected(self, row):
        if self.compacts:
            return row.logits(self.checkpoint.reference)
        return torch.from_numpy(self.checkpoint.logits(row.tokens))

    def shown(self, row):
        return row.tokens

    def attempt(self, call, fault):
        """A call that fails is made again, unless it was as good as done."""
        before = self.subjects[-1].visible()
        # A fault may cost a row its K/V, which in a compacted one cannot be had again.
        if fault is None or any(row.is_compacted for row in self.rows):
            call()
        elif fails(call, *fault) and self.subjects[-1].visible() == before:
            assert_pool_is_sound(self.model)
            call()

    def adopt(self, generator, rows):
        self.subjects = [*self.subjects[-2:], Subject(generator, [row.copy() for row in rows])]

    @initialize(kind=st.integers(0, 2))
    def first(self, kind):
        self.start(kind)

    @rule(kind=st.integers(0, 2))
    def start(self, kind):
        options = {"context_overflow": "slide", "max_length": MAX_LENGTH, "keep_first": KEEP_FIRST}
        options |= {"batch_size": 2, "chunk_size": 23, **NO_EOS}
        self.adopt(new_generator(self.model, None, self.speculations[kind], **options), [])
        self.reset()

    @rule()
    def reset(self):
        self.generator.reset()
        threshold = T if self.checkpoint.reference.config.model_type == "phi3" else math.inf
        self.rows[:] = [OracleRow(threshold=threshold) for _ in range(2)]
        self.append(0, T - 1, 0, None)
        self.append(1, T - 3, 0, None)

    @rule(row=ROWS, count=st.sampled_from([1, 2, 7, 30, T]), seed=SEEDS, fault=FAULTS)
    def append(self, row, count, seed, fault):
        tokens = random_tokens(count, seed)
        self.attempt(partial(self.generator.append_tokens, tokens, row=row), fault)
        self.extend(self.rows[row], tokens)
        self.rows[row].run()

    def extend(self, row, tokens):
        if len(row.kept) + len(tokens) > MAX_LENGTH:
            row.slide(KEEP_FIRST, max(MAX_LENGTH // 2 - len(tokens), 0))
        row.extend(tokens)

    @rule(count=st.integers(1, 4), fault=FAULTS)
    def generate(self, count, fault):
        for step in range(count if all(row.kept for row in self.rows) else 0):
            self.attempt(self.generator.generate_next_token, fault if step == count - 1 else None)
            self.follow_step(self.subjects[-1])

    def follow_step(self, subject):
        for row, token in zip(subject.rows, subject.generator.get_next_tokens(), strict=True):
            logits = self.expected(row).numpy()
            best = np.delete(logits, EOS).max()
            np.testing.assert_allclose(logits[token], best, rtol=0, atol=TOLERANCE)
            self.extend(row, [int(token)])

    def attempt_jointly(self, call, subjects, fault, fills_pool):
        """A joint call that fails has changed all its generators, or none."""
        before = [subject.visible() for subject in subjects]
        generators = [subject.generator for subject in subjects]
        if fills_pool:
            with full_pool(self.model):
                call(generators)
        elif fault and not any(row.is_compacted for each in subjects for row in each.rows):
            fails(partial(call, generators), *fault)
        if [subject.visible() for subject in subjects] == before:
            assert_pool_is_sound(self.model)
            call(generators)

    @rule(fault=FAULTS, fills_pool=st.booleans())
    def generate_jointly(self, fault, fills_pool):
        subjects = [each for each in self.subjects if all(row.kept for row in each.rows)]
        self.attempt_jointly(self.model.generate_next_tokens, subjects, fault, fills_pool)
        for subject in subjects:
            self.follow_step(subject)

    @rule(count=st.sampled_from([1, 7, 20]), seed=SEEDS, fault=FAULTS, fills_pool=st.booleans())
    def append_jointly(self, count, seed, fault, fills_pool):
        tokens = [
            [random_tokens(count, seed * index), random_tokens(count, seed)]
            for index in range(len(self.subjects))
        ]
        call = partial(self.model.append_tokens, tokens=tokens)
        self.attempt_jointly(call, self.subjects, fault, fills_pool)
        for subject, lists in zip(self.subjects, tokens, strict=True):
            for row, own in zip(subject.rows, lists, strict=True):
                self.extend(row, own)
                row.run()

    @rule(row=ROWS, length=st.sampled_from([0, 1, 16, 32, T - 1, T, T + 1]), fault=FAULTS)
    def rewind(self, row, length, fault):
        length = min(length, len(self.rows[row].kept))
        self.attempt(partial(self.generator.rewind_to, length, row=row), fault)
        self.rows[row].rewind(length)

    @precondition(lambda self: self.compacts)
    @rule(row=ROWS, share=st.sampled_from([0.5, 0.95]), seed=SEEDS, fault=FAULTS)
    def compact(self, row, share, seed, fault):
        draws = np.random.default_rng(seed).random(len(self.rows[row].kept))
        kept = np.flatnonzero(draws < share).tolist()
        self.attempt(partial(self.generator.compact, kept, row=row), fault)
        self.rows[row].compact(kept)

    @rule(row=ROWS, seed=SEEDS, fault=FAULTS)
    def score(self, row, seed, fault):
        if not (oracle := self.rows[row].copy()).kept:
            return
        tokens, expected = random_tokens(4, seed), []
        self.attempt(partial(self.generator.score, tokens, row=row), fault)
        for token in tokens:
            expected.append(self.expected(oracle).log_softmax(0)[token])
            oracle.extend([token])
        assert_close(self.generator.score(tokens, row=row), expected)

    @rule(row=ROWS, size=st.sampled_from([1, 6, 30]), seed=SEEDS, fault=FAULTS, fills=st.booleans())
    def verify_tree(self, row, size, seed, fault, fills):
        if not (oracle := self.rows[row]).kept:
            return
        tokens, parents = random_tree(size, seed)
        # One branch starts with the row's best token, so that a step goes along the tree too.
        tokens[-1] = int(self.expected(oracle).index_fill(0, torch.tensor(EOS), -1e9).argmax())
        parents[-1] = -1
        found = []
        verify = partial(self.generator.get_tree_logits, tokens, parents, row=row)
        if fills:
            with full_pool(self.model):
                found.append(verify())
        else:
            self.attempt(lambda: found.append(verify()), fault)
        logits = found[-1] if found else verify()
        for node in {size // 2, max(size - 2, 0)}:
            branch = oracle.copy()
            branch.extend(path_to(node, tokens, parents))
            assert_close(logits[node], self.expected(branch).numpy())
        self.untaken = row, path_to(max(size - 2, 0), tokens, parents)

    @precondition(lambda self: self.untaken[1])
    @rule(
        count=st.sampled_from([1, 2, 30]), leaves=st.booleans(), fault=FAULTS, fills=st.booleans()
    )
    def append_along_tree(self, count, leaves, fault, fills):
        row, path = self.untaken
        self.untaken = row, path[count:]
        tokens = path[:count] + [7] * leaves
        append = partial(self.generator.append_tokens, tokens, row=row)
        self.attempt_jointly(lambda _: append(), self.subjects[-1:], fault, fills)
        self.extend(self.rows[row], tokens)
        self.rows[row].run()
        self.read(None)

    @rule(fault=FAULTS)
    def read(self, fault):
        if all(row.kept for row in self.rows):
            self.attempt(self.generator.get_logits, fault)
            expected = [self.expected(row).numpy() for row in self.rows]
            assert_close(self.generator.get_logits()[:, 0], expected)

    @rule(fault=FAULTS)
    def fork(self, fault):
        self.attempt(self.generator.fork, fault)
        self.adopt(self.generator.fork(), self.rows)

    @rule(fault=FAULTS)
    def save_and_load(self, fault):
        self.generator.save(path := new_folder() / "state")
        self.attempt(partial(kvext.Generator.load, self.model, path), fault)
        self.adopt(kvext.Generator.load(self.model, path), self.rows)

    @precondition(lambda self: not self.compacts)
    @rule(row=ROWS)
    def search_beams(self, row):
        if 0 < len(tokens := self.rows[row].tokens) < MAX_LENGTH:
            beams = new_generator(self.model, tokens, num_beams=2, **NO_EOS)
            generate(beams, 3)
            beams.append_tokens([5])
            assert_close(beams.get_logits()[0, 0], self.checkpoint.logits(beams.get_sequence(0)))

    @rule()
    def turn_to_another(self):
        self.subjects.append(self.subjects.pop(0))

    @rule(fault=FAULTS)
    def release_cache(self, fault):
        self.attempt(self.model.release_cache, fault)

    @invariant()
    def all_hold_their_tokens(self):
        for subject in self.subjects:
            assert subject.visible() == list(map(self.shown, subject.rows))
        assert_pool_is_sound(self.model)

    def teardown(self):
        while self.subjects:
            with self.generator:
                self.read(None)
            self.subjects.pop()


def edit_at_random(device, n_examples=40, checkpoint=None, compacts=False, machine=Edits, **more):
    """Another checkpoint is compacted only if asked, and has next to no margin behind windows."""
    compacts = compacts or checkpoint is None
    checkpoint = checkpoint or tiny("phi3_narrow")
    model, draft_model = (checkpoint.load(device, **more) for _ in range(2))
    model.core.runtime.rows.geometry.margin = 2
    quick = settings(
        max_examples=n_examples,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(
        lambda: machine(checkpoint, model, draft_model, compacts), settings=quick
    )
    gc.collect()
    assert model.cache_stats().used_bytes == draft_model.cache_stats().used_bytes == 0
