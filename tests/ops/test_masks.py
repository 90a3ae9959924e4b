"""Attention of a tree's nodes. The oracle attends over each node's own path, as a plain chain."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from kvext.cache.step import Segment
from kvext.checks import ceil_div
from kvext.ops import native, prefill
from kvext.ops.backend import AttentionRule, BlockSparsity, Int8Pages, StepIndices, attend_in_pages
from kvext.ops.check_cases import Side
from tests.ops.pages import DTYPES, NAN, Rows, assert_rounded, attend, ints
from tests.ops.test_soft_cap import run

SCALE = 0.2
RULES = {
    "plain": AttentionRule(SCALE),
    "window_past_the_root": AttentionRule(SCALE, window=70),
    "window_within_the_tree": AttentionRule(SCALE, window=3),
    "sparse": AttentionRule(SCALE, sparsity=BlockSparsity(2, 2, 3, 1)),
    "capped": AttentionRule(SCALE, window=9, score_cap=3.0),
}
EACH_RULE = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


@dataclass
class Tree:
    """A row's new tokens: a chain of `n_chained` that ends at key `start`, and then the nodes."""

    start: int
    n_nodes: int
    n_chained: int = 0

    def __post_init__(self):
        chooser = random.Random(self.n_nodes)
        self.paths = [[*range(self.start - back)] for back in reversed(range(self.n_chained))]
        nodes = [[*range(self.start)]]
        for node in range(self.n_nodes):
            nodes.append([*chooser.choice(nodes[-4:]), self.start + node])
        self.paths += nodes[1:]
        self.length = self.start + self.n_nodes


def step_of(table, trees):
    tokens = [(row, tree, path) for row, tree in enumerate(trees) for path in tree.paths]
    n_words = ceil_div(max(1, *(tree.n_nodes for tree in trees)), 32)
    seen = np.zeros((len(tokens), n_words * 32), bool)
    for bits, (_, tree, path) in zip(seen, tokens, strict=True):
        bits[[key - tree.start for key in path[tree.start :]]] = True
    words = np.packbits(seen, axis=1, bitorder="little").view(np.int32)
    firsts = np.cumsum([0] + [len(tree.paths) for tree in trees]).tolist()
    per_token = [(-1, row, path[-1] + 1, tree.start) for row, tree, path in tokens]
    slots, rows, kv_lens, starts = ints(per_token, table.device).T.contiguous()
    segments = [Segment(firsts[i], len(tree.paths), tree.length) for i, tree in enumerate(trees)]
    seen = ints(words.tolist(), table.device)
    return StepIndices(slots, rows, kv_lens, table, segments, seen=seen, seen_starts=starts)


def in_float64(q, dense, trees, rule):
    paths = [(kv, path) for kv, tree in zip(dense, trees, strict=True) for path in tree.paths]
    results = []
    for query, (kv, path) in zip(q.cpu(), paths, strict=True):
        positions = torch.arange(len(path))
        seen = torch.ones(len(query), len(path), dtype=torch.bool)
        if rule.window:
            seen &= positions >= len(path) - rule.window
        if rule.sparsity:
            size, n_local, stride, head_step = rule.sparsity
            blocks = positions // size
            shifts = torch.arange(len(query))[:, None] * head_step
            seen &= (blocks > blocks[-1] - n_local) | ((blocks + shifts + 1) % stride == 0)
        results.append(attend(query, *kv[:, path], rule.scale, seen, rule.score_cap or None)[0])
    return torch.stack(results)


def case(trees, device, dtype=torch.float32, group=3, head_dim=16):
    rows = Rows([tree.length for tree in trees], 1, head_dim, dtype, device)
    step = step_of(rows.table, trees)
    return torch.randn(len(step.rows), group, head_dim).to(device), rows, step


@EACH_RULE
def test_each_node_sees_its_path_at_the_positions_of_its_depths(device, rule):
    trees = [Tree(125, 36, n_chained=2), Tree(70, 0, n_chained=1), Tree(0, 5), Tree(191, 2)]
    q, rows, step = case(trees, device)
    assert_rounded(run(q, rows.arguments[:2], step, rule), in_float64(q, rows.dense, trees, rule))


@EACH_RULE
@pytest.mark.parametrize("largest_mask", [1 << 28, 1 << 16], ids=["whole", "in_pieces"])
def test_a_large_tree_on_cuda_goes_through_sdpa(cuda, monkeypatch, rule, largest_mask):
    monkeypatch.setattr(prefill, "_LARGEST_MASK", largest_mask)
    trees = [Tree(150, 70, n_chained=3), Tree(9, 3), Tree(40, 0, n_chained=20)]
    q, rows, step = case(trees, cuda)
    if rule.window:
        rows.table[0, : (148 - rule.window) // 16] = 10**6
    out = run(q, rows.arguments[:2], step, rule, prefill.attend)
    assert_rounded(out, in_float64(q, rows.dense, trees, rule))


@pytest.mark.parametrize("name", ["plain", "window_past_the_root"])
@pytest.mark.parametrize("n_rows", [2, 8])
def test_trees_of_rows_that_share_pages_keep_their_own_masks(device, name, n_rows):
    trees = [Tree(60, 70) for _ in range(n_rows)]
    for row, tree in enumerate(trees):  # Earlier steps have computed the other nodes.
        tree.paths = tree.paths[-1 - row :][:1]
    q, rows, step = case(trees, device, group=4)
    rows.table[1:] = rows.table[0]
    expected = in_float64(q, rows.dense[:1] * n_rows, trees, RULES[name])
    assert_rounded(run(q, rows.arguments[:2], step, RULES[name]), expected)


def check_that_a_fault_reaches_only_descendants(q, pages, step, tree, faulty, attention):
    rule = RULES["plain"]
    before = run(q, pages, step, rule, attention).cpu()
    key = tree.start + 1
    faulty[step.page_table[0, key // 16], 0, key % 16] = NAN
    after = run(q, pages, step, rule, attention).cpu()
    descends = torch.tensor([key in path for path in tree.paths])
    assert not descends[2:].all()
    assert after[descends].isnan().all()
    assert torch.equal(after[~descends], before[~descends])


@DTYPES
@pytest.mark.parametrize("part", [0, 1], ids=["k", "v"])
@pytest.mark.parametrize("n_nodes", [5, 17])
def test_nan_in_a_node_reaches_only_its_descendants(device, dtype, part, n_nodes):
    tree = Tree(20, n_nodes)
    q, rows, step = case([tree], device, dtype, group=2)
    pages = rows.arguments[:2]
    attention = prefill.attend if device == "cuda" else attend_in_pages
    check_that_a_fault_reaches_only_descendants(q, pages, step, tree, pages[part], attention)


@pytest.mark.parametrize("part", [0, 1], ids=["k", "v"])
@pytest.mark.parametrize("n_nodes", [5, 17])
def test_int8_nodes_match_float64_and_keep_nan_to_themselves(device, part, n_nodes):
    tree = Tree(15, n_nodes)
    codes = torch.randint(-127, 128, (2, 2, 1, 16, 64), dtype=torch.int8)
    scales = torch.rand(2, 2, 1, 16, 1) / 50
    dense = (codes.double() * scales).view(2, 32, 1, 64)
    pages = list(map(Int8Pages, codes.to(device), scales.to(device)))
    step = step_of(ints([[0, 1]], device), [tree])
    q = torch.randn(n_nodes, 2, 64).to(device)
    rule = RULES["plain"]
    assert_rounded(run(q, pages, step, rule), in_float64(q, [dense], [tree], rule))
    faulty = pages[part].scales
    check_that_a_fault_reaches_only_descendants(q, pages, step, tree, faulty, attend_in_pages)


@EACH_RULE
def test_integer_products_are_masked_too(instruction_set, rule):
    trees = [Tree(100, 40)]
    q, rows, step = case(trees, "cpu", torch.float16, head_dim=64)
    queue = native.cpu_queue(2, attends_in_integers=True)
    out = run(q, rows.arguments[:2], step, rule, queue=queue)
    assert (out - in_float64(q, rows.dense, trees, rule)).abs().max() < 2**-10


@EACH_RULE
def test_a_tree_has_as_many_tasks_as_a_chain(rule):
    def task_counts(tree):
        q, rows, step = case([tree], "cpu")
        recorder = native.cpu_recorder()
        _out = run(q, rows.arguments[:2], step, rule, queue=recorder)
        recorder.replay(1)
        return recorder.task_counts()

    assert task_counts(Tree(1000, 16)) == task_counts(Tree(1016, 0, n_chained=16))


def test_a_recorded_step_reads_its_masks_at_each_replay(device):
    tree = Tree(30, 6)
    q, rows, step = case([tree], device)
    words = step.seen.clone()
    step.seen.fill_(-1)
    side = Side(q.device, native.FastPaths())
    recorder = side.recorder()
    rule = RULES["window_within_the_tree"]
    out = run(q, rows.arguments[:2], step, rule, queue=recorder)
    side.replay(recorder)
    step.seen.copy_(words)
    side.replay(recorder)
    assert_rounded(out, in_float64(q, rows.dense, [tree], rule))
