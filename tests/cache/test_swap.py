"""Swapped pages of a real model come back with the same bytes."""

import numpy as np

import kvext
from kvext.cache.planner import Planner
from tests.checkpoints import PAGE_BYTES, new_generator, random_tokens, tiny
from tests.editing.faults import assert_pool_is_sound


def test_an_undone_compaction_in_a_full_pool_changes_no_logit(each_device, tmp_path, monkeypatch):
    def compacted(model):
        generator = new_generator(model, random_tokens(32))
        generator.compact([0, *range(5, 32)])
        return generator

    checkpoint = tiny("phi3_narrow")
    twin = compacted(checkpoint.load(each_device))
    planned, steps = [], Planner.steps
    monkeypatch.setattr(Planner, "steps", lambda *a, **k: planned.extend(a[1]) or steps(*a, **k))
    generator = compacted(model := checkpoint.load(each_device, max_cache_bytes=2 * PAGE_BYTES))
    rows, row = model.core.runtime.rows, planned[0]

    def compact_and_undo():
        savepoint = rows.savepoint(row)
        rows.compact(row, range(3, 28))
        rows.restore(savepoint)
        assert len(row.swapped) == 2

    compact_and_undo()
    generator.save(tmp_path / "state")
    loaded = kvext.Generator.load(checkpoint.load(each_device), tmp_path / "state")
    compact_and_undo()
    for each in generator, loaded, twin:
        each.append_tokens([5])
    np.testing.assert_array_equal(generator.get_logits(), twin.get_logits())
    np.testing.assert_array_equal(loaded.get_logits(), twin.get_logits())
    assert_pool_is_sound(model)
