"""The benchmarks' tests run on each device, with the fixtures of kvext's own tests."""

from tests.conftest import _gpu, _seed, each_device  # noqa: F401
