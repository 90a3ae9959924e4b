"""Checks in the disassembly of a NEON build that its hot loops are vector code with no spills."""

import re
import subprocess
import sys
from pathlib import Path

FLOATS, INTEGERS = r"fmla\tv\d+\.4s", r"smull2?\tv\d+\.4s"
# For each kernel, what some hot loop of it must have: the products, the widening of float16 and
# bfloat16, and MXFP4's table.
EXPECTED = {
    "linear": [FLOATS, r"fcvtl\t", r"shl\tv\d+\.4s.*#16"],
    "block_linear": [INTEGERS, r"tbl\t"],
    "attention": [FLOATS, INTEGERS, r"fcvtl\t"],
}
SCALAR_PRODUCT = r"(fmadd|fmul)\ts\d"
VECTOR_ON_STACK = r"(st|ld)(u?r|p)\tq.*\[(sp|x29)"


def innermost_loops(path):
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "-C", "--no-show-raw-insn", path]
    _, *parts = re.split(r"\n[0-9a-f]+ <(.*)>:\n", subprocess.check_output(command, text=True))
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        code = {int(at, 16): text for at, text in re.findall(r"([0-9a-f]+):\t(.*)", body)}
        last_end = -1
        for end, text in code.items():
            jump = re.match(r"(?:b\.\w+|[ct]bn?z)\t(?:.*, )?([0-9a-f]+) <", text)
            if jump and (start := int(jump[1], 16)) < end and start in code:
                if start > last_end:
                    yield name, [code[at] for at in range(start, end, 4)]
                last_end = end


def count(pattern, lines):
    return sum(bool(re.match(pattern, line)) for line in lines)


def problems(kernel, path):
    hot = [loop for loop in innermost_loops(path) if count(f"{FLOATS}|{INTEGERS}", loop[1]) >= 2]
    print(f"{kernel}: {len(hot)} hot loops")
    for pattern in EXPECTED[kernel]:
        if not any(count(pattern, lines) for _, lines in hot):
            yield f"no hot loop of {kernel} has {pattern}"
    for name, lines in hot:
        if count(SCALAR_PRODUCT, lines):
            yield f"{name} has scalar products"
        if count(VECTOR_ON_STACK, lines):
            yield f"{name} spills"


if __name__ == "__main__":
    found = []
    for kernel in EXPECTED:
        [path] = Path(sys.argv[1]).glob(f"**/neon.dir/**/{kernel}.cpp.o")
        found += problems(kernel, path)
    sys.exit("\n".join(found) or None)
