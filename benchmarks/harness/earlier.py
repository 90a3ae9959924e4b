"""Runs a benchmark's work in another process, on this checkout or on an earlier one."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parents[2]


def built(checkout: str) -> Path:
    """Return a folder with a built kvext. `checkout` is such a folder, or a commit to build."""
    if Path(checkout, "kvext").is_dir():
        return Path(checkout).resolve()
    root = HERE / "build" / "earlier" / checkout
    if not any(root.glob("kvext/ops/_cpu*.so")):
        root.mkdir(parents=True, exist_ok=True)
        files = subprocess.check_output(["git", "archive", checkout], cwd=HERE)
        subprocess.run(["tar", "-x"], input=files, cwd=root, check=True)
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(command, cwd=root, env=os.environ | {"KVEXT_CUDA": "0"}, check=True)
    return root


class Worker:
    """A process that holds an instance of a class named `Work`, and uses the kvext in `root`.

    `file` is the name of the class's file, beside this one. It may use only kvext's public names.
    Arguments and results travel as JSON.
    """

    def __init__(self, root: Path, file: str, *arguments: Any) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, Path(__file__).with_name(file)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(root)},
            text=True,
        )
        package = Path(self(*arguments))
        assert package.is_relative_to(root), f"the worker imported {package}, outside {root}"

    def __call__(self, *call: Any) -> Any:
        """Call a method, given its name and then its arguments."""
        print(json.dumps(call, default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


if __name__ == "__main__":
    work = runpy.run_path(sys.argv[1])["Work"](*json.loads(input()))
    print(json.dumps(sys.modules["kvext"].__file__), flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(work, name)(*arguments)), flush=True)
