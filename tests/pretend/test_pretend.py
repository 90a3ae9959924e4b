"""The pretend device refuses what a GPU refuses, and waits where one does. With a GPU, the same
tests show that those are indeed a GPU's rules."""

import pytest
import torch

from tests.pretend.limits import NEED_A_REAL_GPU
from tests.sanitizers import ROOT
from tests.traffic import watched


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.numpy(),
        lambda x: x[1:].view(3, 1) + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])).pin_memory(),
    ],
)
def test_a_tensor_in_the_wrong_place_is_refused(cuda, mistake):
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(4, device=cuda))


@pytest.mark.parametrize(
    ("work", "n_waits"),
    [
        (lambda x: (x * 2).sum(), 0),
        (lambda x: x.copy_(torch.ones(4).pin_memory(), non_blocking=True), 0),
        (lambda x: x.copy_(torch.ones(4)), 1),
        (lambda x: torch.tensor([1], device=x.device), 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: x[x > 0], 1),
        (lambda x: (x.cpu(), x.tolist(), x[0].item()), 3),
    ],
)
def test_waits_are_counted(cuda, work, n_waits):
    x = torch.ones(4, device=cuda)
    with watched() as traffic:
        work(x)
    assert traffic.n_waits == n_waits


def test_each_listed_test_exists():
    source = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert all(f"def {name}(" in source for name in NEED_A_REAL_GPU)
