"""The random edits and the fault injection, with pages that come from the disk and go to it."""

import random
import shutil
import sys
import traceback

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import rule

from kvext.disk.disk_cache import DiskCache
from tests.checkpoints import assert_close, new_generator, random_tokens, tiny
from tests.disk.folders import ask, n_computed, page_files
from tests.editing.faults import ERRORS, assert_pool_is_sound, fails, watched
from tests.editing.machine import FAULTS, SEEDS, Edits, edit_at_random


class EditsOnDisk(Edits):
    @rule(fault=FAULTS)
    def restart(self, fault):
        """Keep the tokens of both rows, and leave their pages only on the disk."""
        rows = [row.tokens for row in self.rows]
        self.subjects = self.subjects[-1:]
        self.generator.reset()
        self.model.release_cache()
        for index, (row, tokens) in enumerate(zip(self.rows, rows, strict=True)):
            row.slide(0, len(tokens))
            if tokens:
                self.attempt(lambda: self.generator.append_tokens(tokens, row=index), fault)  # noqa: B023
                row.run()

    @rule(seed=SEEDS, kind=st.sampled_from(["flip", "cut", "delete"]))
    def damage(self, seed, kind):
        self.model.flush_cache()
        files = page_files(self.model.core.disk._folder.path.parent)
        for path in random.Random(seed).sample(files, len(files) // 4):
            contents = path.read_bytes()
            if kind == "delete":
                path.unlink()
            else:
                path.write_bytes(contents[:-200] + (b"\x7f" * 200 if kind == "flip" else b""))


def stages_on_disk(call):
    """Return those of the call's stages that lie within the disk's `store` or `restore`."""
    entries = DiskCache.store.__code__, DiskCache.restore.__code__
    points = []

    def note(point):
        is_inside = any(
            frame.f_code in entries for frame, _ in traceback.walk_stack(sys._getframe())
        )
        points.append(point if is_inside else None)

    watched(call, note)
    last = {point: number for number, point in enumerate(points) if point}
    return sorted({*last.values(), *map(points.index, last)})


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", [None, slow("gemma3"), slow("qwen3_5")])
def test_random_edits_faults_and_damage_leave_every_generator_exact(name, tmp_path, monkeypatch):
    reads, read = [], DiskCache._read
    monkeypatch.setattr(DiskCache, "_read", lambda *a: reads.extend(a[2]) or read(*a))
    checkpoint = name and tiny(name)
    edit_at_random("cpu", 8, checkpoint, machine=EditsOnDisk, cache_dir=tmp_path)
    assert len(reads) > 10


@pytest.mark.parametrize(("name", "stride"), [("llama", 11), slow("llama", 2), slow("lfm2", 5)])
def test_a_fault_at_any_stage_of_reading_and_writing_leaves_all_exact(name, stride, tmp_path):
    checkpoint, tokens = tiny(name), random_tokens(70)
    intact, cache_dir = tmp_path / "intact", tmp_path / "cache"
    n_computed(intact, tokens[:40], checkpoint)
    model, expected = checkpoint.load(cache_dir=cache_dir), checkpoint.logits(tokens)

    def prepared():
        model.release_cache()
        shutil.rmtree(cache_dir)
        shutil.copytree(intact, cache_dir)
        generator = new_generator(model)
        return generator, lambda: generator.append_tokens(tokens)

    for stage in stages_on_disk(prepared()[1])[::stride]:
        generator, append = prepared()
        fails(append, stage, ERRORS[stage % 3], model)
        assert_pool_is_sound(model)
        if not generator.token_count():
            append()
        assert_close(generator.get_logits()[0, 0], expected)
        generator.close()
        model.release_cache()
        logits, count = ask(model, tokens)
        assert_close(logits, expected)
        assert count <= 70 - 32, stage
    assert not model.core.disk._folder._has_warned
