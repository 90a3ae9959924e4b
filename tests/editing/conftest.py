import pytest

from tests.checkpoints import tiny


@pytest.fixture
def checkpoint():
    return tiny("phi3_narrow")


@pytest.fixture
def model(checkpoint, each_device):
    return checkpoint.load(each_device)
