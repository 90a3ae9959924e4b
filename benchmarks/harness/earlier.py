"""Runs a benchmark's work in another process, on this checkout or on an earlier commit."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parents[2]
FIRST_RELEASE = "1ac0b16"


def built(commit: str) -> Path:
    root = HERE / "build" / "earlier" / commit
    if not any(root.glob("kvext/ops/_cpu*.so")):
        root.mkdir(parents=True, exist_ok=True)
        files = subprocess.check_output(["git", "archive", commit], cwd=HERE)
        subprocess.run(["tar", "-x"], input=files, cwd=root, check=True)
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(command, cwd=root, env=os.environ | {"KVEXT_CUDA": "0"}, check=True)
    return root


class Worker:
    """An instance of the class `Work` in `file`, made with the kvext that lies in `root`. The file
    may use only kvext's public names, and arguments and results travel as JSON."""

    def __init__(self, root: Path, file: Path, *arguments: Any) -> None:
        command, pipe = [sys.executable, "-P", __file__, file], subprocess.PIPE
        environment = os.environ | {"PYTHONPATH": str(root)}
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, text=True
        )
        self(*arguments)

    def __call__(self, *call: Any) -> Any:
        """A method's name, then its arguments."""
        print(json.dumps(call, default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


if __name__ == "__main__":
    work = runpy.run_path(sys.argv[1])["Work"](*json.loads(input()))
    print("null", flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(work, name)(*arguments)), flush=True)
