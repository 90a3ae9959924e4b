"""Savepoints of rows, over a pretend model whose K/V is a hash of all that a token attends to.

As in a real model, the K/V of a compacted row then comes out differently if it is computed again.
"""

import itertools
import random
from collections import namedtuple

import pytest

from kvext.cache import allocation
from kvext.cache.planner import Planner
from kvext.cache.pool import PagePool
from kvext.cache.rows import Rows
from kvext.errors import CacheFullError
from tests.editing.faults import assert_rows_are_sound, fails, stages

PAGE, THRESHOLD = 4, 40
Adapter = namedtuple("Adapter", "fingerprint")
ADAPTER = Adapter("one")


class Pretend:
    page_bytes = 1

    def __init__(self, capacity):
        self.slots, self.n_swapped = {}, 0
        self.rows = Rows(PagePool(self, capacity, most_idle=capacity), PAGE, 10_000)
        self.planner = Planner(self.rows, lambda extent: int(extent > THRESHOLD), True)

    def grow(self, n_pages):
        pass

    def copy(self, source, target):
        self.page_in(target, 0, self.contents(source))

    def move_slots(self, _, sources, targets):
        self.slots.update(zip(targets, [self.slots[slot] for slot in sources], strict=True))

    def contents(self, page):
        return [self.slots.get(page * PAGE + offset) for offset in range(PAGE)]

    def page_out(self, page):
        self.n_swapped += 1
        return self.contents(page)

    def page_in(self, page, _, contents):
        self.slots.update(enumerate(contents, page * PAGE))

    def run(self, *rows):
        for step in self.planner.steps(dict.fromkeys(rows, 1), 8, once=False):
            for i, slot in enumerate(step.slots[0]):
                pages = step.page_tables[step.rows[i]]
                seen = self.rows.geometry.slots(pages, 0, range(step.kv_lens[i] - 1))
                own = step.tokens[i], step.positions[i], step.regimes[i], step.adapters[i]
                if slot >= 0:
                    self.slots[slot] = hash((own, *(self.slots[each] for each in seen)))

    def append(self, row, count):
        row.add_resume_point(len(row.tokens))
        row.tokens.extend(range(100, 100 + count))
        self.run(row)

    def kv(self, row):
        pages = (row.swapped.get(i) or self.contents(page) for i, page in enumerate(row.pages))
        return list(itertools.chain(*pages))[: row.n_cached]

    def state(self, row):
        values = row.embeddings, row.gaps, row.adapter, row.resume_points, row.n_reused
        return row.tokens.tolist(), *values

    def new_row(self, is_compacted):
        """It has 22 tokens, in 6 pages."""
        row = self.rows.new()
        row.tokens.extend([*range(8), *self.rows.embedding_ids(1), *range(15)])
        row.embeddings = {8: "a vector"}
        self.run(row)
        self.rows.compact(row, [*range(5), *range(7, 24)] if is_compacted else range(22))
        row.n_reused = 22
        return row


def rewind(model, row):
    model.rows.truncate(row, 7)
    model.append(row, 16)


def compact(model, row):
    model.append(row, 1)
    model.rows.compact(row, [0, *range(6, 23)])
    model.append(row, 5)


def slide(model, row):
    model.rows.renumber(row, [0, 1, *range(10, 22)])
    model.append(row, 9)


def slide_a_fork(model, row):
    model.fork = model.rows.fork(row)  # it stays alive, as it would in a traceback
    model.rows.renumber(model.fork, [0, 1, *range(10, 22)])
    allocation.make_room(model.rows, [model.fork], [row])
    model.append(model.fork, 9)


def change_adapter(model, row):
    model.rows.set_adapter(row, ADAPTER)
    model.run(row)


def cross_the_threshold(model, row):
    model.append(row, THRESHOLD + 1 - row.extent)


def pause(model, row):
    model.rows.pause(row)
    model.run(row)


# Each edit, and the fewest pages in which it fits if no savepoint is taken.
EDITS = {
    rewind: 6,
    compact: 6,
    slide: 6,
    slide_a_fork: 6,
    change_adapter: 6,
    cross_the_threshold: 11,
    pause: 6,
}
each_edit = pytest.mark.parametrize("edit", EDITS, ids=lambda edit: edit.__name__)


def edited_with_a_savepoint(edit, capacity, is_compacted=True):
    """Return a model, the savepoint of a new row, and a call that edits the row."""
    model = Pretend(capacity)
    row = model.new_row(is_compacted)
    return model, model.rows.savepoint(row), lambda: edit(model, row)


def assert_restored(model, row, is_compacted):
    """The row is as one that was never edited, and it goes on as that one does."""
    twin_model = Pretend(100)
    twin = twin_model.new_row(is_compacted)
    model.fork = None
    model.rows.repair()
    assert_rows_are_sound(model.rows)
    assert model.state(row) == twin_model.state(twin)
    if is_compacted:
        assert model.kv(row) == twin_model.kv(twin)
    model.append(row, 2)
    twin_model.append(twin, 2)
    assert model.kv(row) == twin_model.kv(twin)
    assert_rows_are_sound(model.rows)


@each_edit
@pytest.mark.parametrize("is_full", [False, True], ids=["roomy", "full"])
@pytest.mark.parametrize("is_compacted", [False, True], ids=["plain", "compacted"])
def test_an_edit_that_is_cut_short_anywhere_is_undone(edit, is_full, is_compacted):
    arguments = edit, EDITS[edit] if is_full else 100, is_compacted
    edited_with_a_savepoint(*arguments)[2]()  # A first run also fills Python's caches of types.
    for stage in stages(edited_with_a_savepoint(*arguments)[2]):
        model, savepoint, call = edited_with_a_savepoint(*arguments)
        assert fails(call, stage, KeyboardInterrupt)
        model.rows.restore(savepoint)
        assert_restored(model, savepoint.row, is_compacted)


@each_edit
@pytest.mark.parametrize("is_compacted", [False, True], ids=["plain", "compacted"])
def test_a_restore_that_is_cut_short_anywhere_can_be_repeated(edit, is_compacted):
    def edited():
        model, savepoint, call = edited_with_a_savepoint(edit, EDITS[edit], is_compacted)
        call()
        return model, savepoint.row, lambda: model.rows.restore(savepoint)

    for stage in stages(edited()[2]):
        model, row, restore = edited()
        assert fails(restore, stage, KeyboardInterrupt)
        restore()
        assert_restored(model, row, is_compacted)


def test_swapping_in_can_be_cut_short_anywhere():
    def restored():
        model, savepoint, call = edited_with_a_savepoint(compact, 6)
        call()
        model.rows.restore(savepoint)
        assert savepoint.row.swapped
        return model, savepoint.row, lambda: model.rows.swap_in(savepoint.row)

    for stage in stages(restored()[2]):
        model, row, swap_in = restored()
        assert fails(swap_in, stage, KeyboardInterrupt)
        assert_restored(model, row, is_compacted=True)


@each_edit
@pytest.mark.parametrize("is_full", [False, True], ids=["roomy", "full"])
def test_a_committed_edit_is_as_without_a_savepoint_and_swaps_only_in_a_full_pool(edit, is_full):
    model, savepoint, call = edited_with_a_savepoint(edit, EDITS[edit] if is_full else 100)
    row, twin_model = savepoint.row, Pretend(100)
    call()
    del savepoint
    edit(twin_model, twin := twin_model.new_row(is_compacted=True))
    model.rows.collect()
    twin_model.rows.collect()
    assert model.kv(row) == twin_model.kv(twin)
    assert model.rows.pool.n_used == twin_model.rows.pool.n_used
    assert bool(model.n_swapped) == is_full


def test_a_decode_step_makes_no_backup():
    _, savepoint, call = edited_with_a_savepoint(lambda model, row: model.append(row, 1), 6)
    call()
    assert savepoint.backup is None


def test_a_refused_compaction_of_shared_pages_swaps_nothing():
    model = Pretend(7)
    row = model.new_row(is_compacted=True)
    fork = model.rows.fork(row)
    model.append(row, 1)
    savepoint = model.rows.savepoint(row)
    with pytest.raises(CacheFullError):
        model.rows.compact(row, range(1, 23))
    model.rows.restore(savepoint)
    assert model.n_swapped == 0
    assert row.pages[:5] == fork.pages[:5]


def test_rows_that_shared_pages_share_them_again_after_a_swap():
    model = Pretend(6)
    first = model.new_row(is_compacted=True)
    rows, expected = [first, model.rows.fork(first)], model.kv(first)
    savepoints = [model.rows.savepoint(row) for row in rows]
    model.rows.pause(rows[1])
    change_adapter(model, first)
    for savepoint in savepoints:
        model.rows.restore(savepoint)
    model.run(*rows)
    assert [model.kv(row) for row in rows] == [expected, expected]
    assert_rows_are_sound(model.rows)


@pytest.mark.parametrize("seed", range(20))
def test_any_edits_of_several_rows_in_a_small_pool_are_undone(seed):
    rng, model = random.Random(seed), Pretend(14)
    first = model.new_row(is_compacted=True)
    live = [first, model.rows.fork(first), model.rows.new()]

    def edit_at_random():
        for row in rng.choices(live, k=3):
            kept = [index for index in range(len(row.tokens)) if rng.random() < 0.8]
            match rng.randrange(6):
                case 0:
                    model.rows.compact(row, kept)
                case 1:
                    model.rows.renumber(row, kept)
                case 2:
                    model.rows.truncate(row, len(kept))
                case 3:
                    model.rows.set_adapter(row, rng.choice([None, ADAPTER]))
                case _:
                    model.append(row, rng.randrange(1, 9))

    for _ in range(80):
        before = [(model.state(row), model.kv(row), row.regime) for row in live]
        savepoints = [model.rows.savepoint(row) for row in live]
        try:
            has_failed = fails(edit_at_random, rng.randrange(600), KeyboardInterrupt)
        except CacheFullError:
            has_failed = True
        if has_failed:
            for savepoint in savepoints:
                model.rows.restore(savepoint)
            model.rows.repair()
            for row, (state, kv, regime) in zip(live, before, strict=True):
                assert model.state(row) == state
                if row.gaps and kv:
                    assert (model.kv(row)[: len(kv)], row.regime) == (kv, regime)
        savepoint = savepoints = None
        assert_rows_are_sound(model.rows)
