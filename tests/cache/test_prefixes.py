"""What the prefix index and the sharing between rows find, and how much work they do for it."""

import hashlib
import itertools
import random
from array import array

import pytest

from kvext.cache.planner import Planner
from kvext.cache.pool import PagePool
from kvext.cache.rows import Rows
from tests.editing.faults import assert_rows_are_sound

PAGE, CHUNK = 4, 16
KINDS = {
    "full": {},
    "windowed": {"windows": [6]},
    "mixed": {"windows": [0, 6]},
    "recurrent": {"snapshot_pages": 2},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


class Pretend:
    """It computes nothing, and counts the tokens that it is asked to run."""

    page_bytes = 1

    def __init__(self, kind, reuses_prefixes=True, capacity=100_000):
        pool = PagePool(self, capacity, most_idle=capacity)
        self.rows = Rows(pool, PAGE, 100_000, margin=8, **KINDS[kind])
        self.planner = Planner(self.rows, lambda extent: int(extent > 50_000), reuses_prefixes)

    def grow(self, n_pages):
        pass

    def copy(self, source, target):
        pass

    def new_row(self, tokens):
        row = self.rows.new()
        row.tokens.extend(tokens)
        row.n_reused = len(tokens)
        return row

    def run(self, rows, once=False):
        steps = self.planner.steps(dict.fromkeys(rows, 1), CHUNK, once)
        return sum(len(step.tokens) for step in steps)

    def schedule(self, rows):
        """Pass all unfinished rows at each step, as a scheduler does."""
        n_run = 0
        while rows := [row for row in rows if row.n_cached < len(row.tokens)]:
            n_run += self.run(rows, once=True)
        return n_run


def tokens(count, seed):
    return random.Random(seed).choices(range(1000), k=count)


class CountsReads(array):
    """Tokens that count how many of them are read."""

    n_read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.n_read += len(found) if isinstance(index, slice) else 1
        return found

    def tobytes(self):
        self.n_read += len(self)
        return super().tobytes()


class CountsLookups(dict):
    n_lookups = 0

    def __contains__(self, key):
        self.n_lookups += 1
        return super().__contains__(key)


@each_kind
@pytest.mark.parametrize("share", [0, 0.5], ids=["unrelated", "half in common"])
def test_the_work_of_a_step_does_not_grow_with_the_prompts_that_wait(kind, share):
    def work_per_step(length):
        model, common = Pretend(kind), tokens(int(length * share), seed=0)
        index = model.rows.index._pages = CountsLookups()
        rows = [model.new_row(common + tokens(length - len(common), s)) for s in range(1, 7)]
        model.run(rows, once=True)
        for row in rows:
            row.tokens = CountsReads("i", row.tokens)
        index.n_lookups = 0
        for _ in range(10):
            assert model.run(rows, once=True) == CHUNK
        return index.n_lookups, sum(row.tokens.n_read for row in rows)

    assert work_per_step(8000) == work_per_step(2000)


@each_kind
def test_a_row_hashes_each_page_once_and_searches_for_it_only_a_few_times(kind, monkeypatch):
    hashes, sha256 = itertools.count(), hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data: (next(hashes), sha256(data))[1])
    model = Pretend(kind)
    index = model.rows.index._pages = CountsLookups()
    rows = [model.new_row(tokens(200, 0) + tokens(200, seed)) for seed in range(1, 9)]
    assert model.schedule(rows) == 200 + 8 * 200
    assert index.n_lookups < 3 * 8 * 100 * model.rows.n_groups
    for row in rows:
        model.rows.pause(row)
    model.schedule([*rows, model.rows.fork(rows[0])])
    assert next(hashes) == 8 * 100


@pytest.mark.parametrize("kind", ["full", "mixed"])
def test_a_waiting_row_finds_what_another_call_has_computed_meanwhile(kind):
    model = Pretend(kind)
    first, waiting = model.new_row(tokens(40, 1)), model.new_row([*tokens(80, 2), 5])
    model.run([first, waiting], once=True)
    model.run([model.new_row(tokens(80, 2))])
    assert model.run([waiting]) == 1
    assert waiting.n_reused == 80


@each_kind
def test_an_edited_row_is_not_found_under_its_old_tokens(kind):
    model = Pretend(kind)
    row = model.new_row(tokens(41, 1))
    savepoint = model.rows.savepoint(row)
    model.rows.truncate(row, 2)
    row.tokens.extend(tokens(39, 2))
    model.run([row])
    edited = model.new_row(row.tokens)
    model.rows.restore(savepoint)
    model.run([row])
    assert row.n_reused <= 2
    assert model.run([edited]) == 1


@pytest.mark.parametrize("paused", [(0, 1), (0, 2), (1, 2)], ids=str)
@pytest.mark.parametrize("kind", ["full", "recurrent"])
def test_paused_beams_share_the_prefix_that_another_beam_still_has(kind, paused):
    n_pages = 10 + 3 + 3 * 2 * KINDS[kind].get("snapshot_pages", 0)
    model = Pretend(kind, reuses_prefixes=False, capacity=n_pages)
    first = model.new_row(tokens(40, 0))
    model.run([first])
    beams = [first, model.rows.fork(first), model.rows.fork(first)]
    for token, beam in enumerate(beams):
        beam.tokens.append(token)
    model.run(beams)
    for index in paused:
        model.rows.pause(beams[index])
    for beam in beams:
        beam.tokens.append(7)
    assert model.run(beams) == 2 + 2 + 1
    assert_rows_are_sound(model.rows)


@pytest.mark.parametrize("kind", ["windowed", "mixed", "recurrent"])
def test_a_row_that_has_moved_on_does_not_keep_later_ones_from_sharing(kind):
    model, common = Pretend(kind, reuses_prefixes=False), tokens(40, 0)
    old = model.new_row([*common, 2, *tokens(100, 1)])
    model.run([old])
    rows = [model.new_row([*common, token, *tokens(9, 2)]) for token in (1, 3)]
    assert model.run([old, *rows]) == 1 + 50 + 10


def test_a_row_never_waits_for_a_later_one_that_has_no_more_cached():
    model, common = Pretend("full"), tokens(8, 0)
    short, long = model.new_row([*common, 9]), model.new_row([*common, *[1] * 100])
    model.run([short, long], once=True)
    assert short.n_cached == 9


def test_a_row_does_not_go_on_waiting_for_less_than_a_page():
    model, common = Pretend("full"), tokens(8, 0)
    first = model.new_row([*common, *[1] * 100])
    others = [model.new_row([*common, 2, *tokens(100, seed)]) for seed in (1, 2)]
    for _ in range(2):
        model.run([first, *others], once=True)
    assert [row.n_cached for row in others] == [8, 8]
