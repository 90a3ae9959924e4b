"""Checks the built CUDA module's resource report and disassembly. `make cuda-report` runs it."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import nvidia

LOAD_16, STORE_16 = r"LDG\S*\.128", r"STG\S*\.128"
PRODUCT = r"HMMA\.16816\.F32"
# For each kernel: the most registers that it may use, and instructions that each instance must
# have. An SM has 65536 registers, so a budget is what lets the stated threads run on it at once.
EXPECTED = {
    "attend_on_tensor_cores": (  # 3 blocks of 128
        168,
        [PRODUCT, r"LDGSTS\S*\.128", r"LDSM\.16\.M88\.4", r"LDSM\.16\.MT88\.4"],
    ),
    "attend_plainly": (168, [LOAD_16]),  # 3 of 128
    "merge_splits": (80, []),  # 6 of 128
    "multiply_on_tensor_cores": (128, [PRODUCT, LOAD_16]),  # 1 of 512, or 2 of 256
    "multiply_plainly": (128, [LOAD_16]),  # the same
    "choose": (128, [r"ATOMS\.ADD"]),  # 1 of 512
    "norm": (64, [LOAD_16, STORE_16]),  # 1 of 1024
    "move_ranges": (80, [LOAD_16, STORE_16]),  # 6 of 128
    "stage_sources": (80, [LOAD_16, STORE_16]),  # the same
    "delta_rule": (168, []),  # 3 of 128
    "rope_append_wide": (128, []),  # 4 of 128
    # 8 of 128 for the rest.
    "rope_append": (64, []),
    "look_up": (64, [LOAD_16, STORE_16]),
    "activate": (64, [LOAD_16, STORE_16]),
    "append": (64, [LOAD_16, STORE_16]),
    "add_to_stream": (64, []),
    "convolve": (64, []),
    "route": (64, []),
    "mix": (64, [LOAD_16, STORE_16]),
    "note_writers": (64, []),
    "find_routes": (64, []),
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
        budget, instructions = EXPECTED[kernel]
        if n_registers > budget:
            yield f"{symbol} uses {n_registers} registers, but its budget is {budget}"
        if stack or local or re.search(r"\b(LDL|STL)\b", code):
            yield f"{symbol} uses local memory"
        yield from (
            f"{symbol} has no {wanted}" for wanted in instructions if not re.search(wanted, code)
        )
    yield from (f"{kernel} is missing" for kernel in EXPECTED.keys() - registers.keys())
    print(f"{architecture}: {len(parts) // 2} kernels; most registers: {registers}")


if __name__ == "__main__":
    sys.exit(
        "\n".join(f"{arch}: {text}" for arch in ("sm_80", "sm_90") for text in problems(arch))
        or None
    )
