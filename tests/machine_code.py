"""Checks the built CUDA module's resource report and disassembly. `make cuda-report` runs it."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import nvidia

LOAD_16, STORE_16 = r"LDG\S*\.128", r"STG\S*\.128"
# For each kernel, instructions that every instance of it must have.
EXPECTED = {
    "attend_on_tensor_cores": [
        r"HMMA\.16816\.F32",
        r"LDGSTS\S*\.128",
        r"LDSM\.16\.M88\.4",
        r"LDSM\.16\.MT88\.4",
    ],
    "attend_plainly": [LOAD_16],
    "merge_splits": [],
    "append": [LOAD_16, STORE_16],
    "note_writers": [],
    "stage_sources": [LOAD_16, STORE_16],
    "move_ranges": [LOAD_16, STORE_16],
    "rope_append": [],
    "norm": [],
    "activate": [],
}


def dump(option, architecture):
    tools = next(
        path.parent for folder in nvidia.__path__ for path in Path(folder).glob("*/bin/cuobjdump")
    )
    module = importlib.util.find_spec("kvext.ops._cuda").origin
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(
        ["cuobjdump", option, "-arch", architecture, module], env=environment, text=True
    )


def problems(architecture):
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
    usage = {
        name: list(map(int, figures))
        for name, *figures in re.findall(pattern, dump("-res-usage", architecture))
    }
    _, *parts = re.split(r"Function : (\S+)", dump("-sass", architecture))
    registers = {}
    for symbol, code in zip(parts[::2], parts[1::2], strict=True):
        if not (
            kernel := next((name for name in EXPECTED if f"{len(name)}{name}" in symbol), None)
        ):
            yield f"{symbol} is not listed in EXPECTED"
            continue
        n_registers, stack, local = usage[symbol]
        registers[kernel] = max(n_registers, registers.get(kernel, 0))
        if stack or local or re.search(r"\b(LDL|STL)\b", code):
            yield f"{symbol} uses local memory"
        yield from (
            f"{symbol} has no {wanted}"
            for wanted in EXPECTED[kernel]
            if not re.search(wanted, code)
        )
    yield from (f"{kernel} is missing" for kernel in EXPECTED.keys() - registers.keys())
    print(f"{architecture}: {len(parts) // 2} kernels; most registers: {registers}")


if __name__ == "__main__":
    sys.exit(
        "\n".join(f"{arch}: {text}" for arch in ("sm_80", "sm_90") for text in problems(arch))
        or None
    )
