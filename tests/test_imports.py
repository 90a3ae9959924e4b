"""What imports what."""

import re
import subprocess
import sys
from pathlib import Path

from tests.checkpoints import talker


def test_no_test_imports_a_benchmark():
    sources = list(Path(__file__).parent.rglob("*.py"))
    assert len(sources) > 100
    statement = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    assert [path for path in sources if statement.search(path.read_text("utf-8"))] == []


def test_a_chat_with_a_local_model_imports_no_slow_library_that_it_does_not_use():
    program = (
        "import sys, torch; before = set(sys.modules); import kvext; "
        "kvext.Model(sys.argv[1], 'cpu').chat('Hello', max_new_tokens=1); "
        "print(*set(sys.modules) - before)"
    )
    command = [sys.executable, "-c", program, talker().folder]
    imported = set(subprocess.check_output(command, text=True).split())
    assert "jinja2" in imported
    slow = {"huggingface_hub.errors", "huggingface_hub.utils", "filelock", "pydantic", "llguidance"}
    assert not imported & {*slow, "transformers", "PIL", "torch._dynamo"}
