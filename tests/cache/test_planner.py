"""The planner over a pretend model, whose "K/V" for a slot is the regime and tokens behind it."""

import random
from collections import Counter

import pytest

from kvext.cache.planner import Planner
from kvext.cache.pool import PagePool, held
from kvext.cache.row import FREED
from kvext.cache.rows import Rows

PAGE, THRESHOLD, MARGIN = 4, 22, 3


class Pretend:
    page_bytes = 1

    def __init__(self, reuses_prefixes, windows):
        self.slots, self.windows = {}, windows
        pool = PagePool(self, capacity=10_000, most_idle=6 * len(windows))
        self.rows = Rows(pool, PAGE, 10_000, windows, MARGIN)
        self.planner = Planner(self.rows, lambda length: int(length > THRESHOLD), reuses_prefixes)

    def grow(self, n_pages):
        pass

    def shrink(self, n_pages):
        self.slots = {slot: kv for slot, kv in self.slots.items() if slot < n_pages * PAGE}

    def copy(self, source, target):
        for offset in range(PAGE):
            self.slots[target * PAGE + offset] = self.slots.get(source * PAGE + offset)

    def stored(self, pages, group, position):
        page = pages[group :: len(self.windows)][position // PAGE]
        if page == FREED:
            return None
        owner, state = self.slots[page * PAGE + position % PAGE]
        assert owner == group
        return state

    def run(self, wanted, chunk_size, fail_at=None):
        results = [[] for _ in wanted]
        for number, step in enumerate(self.planner.steps(wanted, chunk_size, once=False)):
            assert 0 < len(step.tokens) <= chunk_size
            states = []
            for token, at, regime, row, *slots in zip(
                step.tokens, step.positions, step.regimes, step.rows, *step.slots, strict=True
            ):
                pages = step.page_tables[row]
                before = self.stored(pages, 0, at - 1) if at else (regime,)
                assert before[0] == regime
                states.append((*before, token))
                for group, (slot, window) in enumerate(zip(slots, self.windows, strict=True)):
                    if slot >= 0:
                        assert self.rows.pool.owners(slot // PAGE) == 1
                        self.slots[slot] = group, states[-1]
                    for seen in range(at + 1)[-window:]:
                        assert self.stored(pages, group, seen) == states[-1][: seen + 2]
            if number == fail_at:
                return self.rows.repair()
            for index, target in zip(step.logit_index, step.logit_targets, strict=True):
                results[target].append(states[index])
        for found, (row, count) in zip(results, wanted.items(), strict=True):
            whole = (int(len(row.tokens) > THRESHOLD), *row.tokens)
            assert found == [whole[: end + 1] for end in range(len(whole) - count, len(whole))]


@pytest.mark.parametrize("windows", [[0], [5], [0, 1, 6], [2, 9]], ids=str)
@pytest.mark.parametrize("seed", range(30))
def test_any_edits_leave_the_right_kv_and_the_right_counts(seed, windows):
    rng, model = random.Random(seed), Pretend(seed % 3 > 0, windows)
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
        pool, owners = model.rows.pool, Counter(page for row in live for page in held(row.pages))
        assert [pool.owners(page) for page in range(pool.n_pages)] == [
            owners[page] for page in range(pool.n_pages)
        ]
        assert pool.n_used == len(owners)
        for row in live:
            assert len(row.pages) == -(-row.n_cached // PAGE) * len(windows)
            for group, window in enumerate(windows):
                found = [model.stored(row.pages, group, at) for at in range(row.n_cached)]
                n_freed = found.count(None) if window else 0
                whole = row.regime, *row.tokens
                assert found[n_freed:] == [whole[: at + 2] for at in range(n_freed, row.n_cached)]
        del row  # or it would outlive being dropped
