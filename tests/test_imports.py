"""The benchmarks import from the tests, and never the other way round."""

import re
from pathlib import Path


def test_no_test_imports_a_benchmark():
    sources = list(Path(__file__).parent.rglob("*.py"))
    assert len(sources) > 100
    statement = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    assert [path for path in sources if statement.search(path.read_text("utf-8"))] == []
