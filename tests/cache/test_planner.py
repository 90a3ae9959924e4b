"""The planner over a pretend model, whose "K/V" for a slot is the regime and tokens behind it."""

import random
from collections import Counter

import pytest

from kvext.cache.planner import Planner
from kvext.cache.pool import PagePool
from kvext.cache.rows import Rows

PAGE, THRESHOLD = 4, 22


class Pretend:
    page_bytes = 1

    def __init__(self, reuses_prefixes):
        self.slots = {}
        self.rows = Rows(PagePool(self, capacity=10_000, most_idle=6), PAGE, n_positions=10_000)
        self.planner = Planner(self.rows, lambda length: int(length > THRESHOLD), reuses_prefixes)

    def grow(self, n_pages):
        pass

    def shrink(self, n_pages):
        self.slots = {slot: kv for slot, kv in self.slots.items() if slot < n_pages * PAGE}

    def copy(self, source, target):
        for offset in range(PAGE):
            self.slots[target * PAGE + offset] = self.slots.get(source * PAGE + offset)

    def stored(self, pages, position):
        return self.slots[pages[position // PAGE] * PAGE + position % PAGE]

    def run(self, wanted, chunk_size, fail_at=None):
        results = [[] for _ in wanted]
        for number, step in enumerate(self.planner.steps(wanted, chunk_size, once=False)):
            assert 0 < len(step.tokens) <= chunk_size
            states = []
            for token, at, regime, slot, row in zip(
                step.tokens, step.positions, step.regimes, step.slots, step.rows, strict=True
            ):
                before = self.stored(step.page_tables[row], at - 1) if at else (regime,)
                assert before[0] == regime
                states.append((*before, token))
                if slot >= 0:
                    assert self.rows.pool.owners(slot // PAGE) == 1
                    self.slots[slot] = states[-1]
            if number == fail_at:
                return self.rows.repair()
            for index, target in zip(step.logit_index, step.logit_targets, strict=True):
                results[target].append(states[index])
        for found, (row, count) in zip(results, wanted.items(), strict=True):
            whole = (int(len(row.tokens) > THRESHOLD), *row.tokens)
            assert found == [whole[: end + 1] for end in range(len(whole) - count, len(whole))]


@pytest.mark.parametrize("seed", range(30))
def test_any_edits_leave_the_right_kv_and_the_right_counts(seed):
    rng, model = random.Random(seed), Pretend(reuses_prefixes=seed % 3 > 0)
    live = [model.rows.new() for _ in range(4)]
    for _ in range(150):
        index, move = (
            rng.randrange(4),
            rng.choice(["append", "rewind", "fork", "drop", "release", "run", "run", "run"]),
        )
        if move == "append":
            live[index].tokens.extend(rng.choices([0, 1], [9, 1], k=rng.randrange(1, 14)))
        elif move == "rewind":
            model.rows.truncate(live[index], rng.randint(0, len(live[index].tokens)))
        elif move == "fork":
            live[index] = model.rows.fork(rng.choice(live))
        elif move == "drop":
            live[index] = model.rows.new()
        elif move == "release":
            model.rows.release_unused()
            assert model.rows.pool.n_pages == model.rows.pool.n_used
        else:
            wanted = {
                row: rng.choice([1, rng.randint(1, len(row.tokens))])
                for row in live
                if row.tokens and rng.random() < 0.8
            }
            model.run(wanted, rng.choice([1, 5, 64]), rng.choice([None, None, 0, 1]))
            del wanted

        model.rows.collect()
        pool, owners = model.rows.pool, Counter(page for row in live for page in row.pages)
        assert [pool.owners(page) for page in range(pool.n_pages)] == [
            owners[page] for page in range(pool.n_pages)
        ]
        assert pool.n_used == len(owners)
        assert all(len(row.pages) == -(-row.n_cached // PAGE) for row in live)
        assert all(
            model.stored(row.pages, at) == (row.regime, *row.tokens[: at + 1])
            for row in live
            for at in range(row.n_cached)
        )
