"""Holds the CUDA module's machine code to its budgets, on each architecture.
`make cuda-report` runs this."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from tests.machine_code import budgets
from tests.machine_code.disassembly import architectures, kernels
from tests.sanitizers import ROOT, cmake_build

ARCHITECTURES = (80, 89, 90, 100, 120)
BUILD = ROOT / "build" / f"{sys.implementation.cache_tag}-cuda-report"


def divides_in_a_loop(kernel):
    return any(map(kernel.divides_in, kernel.loops))


def uses_local_memory(kernel):
    return bool(kernel.local_bytes or kernel.count(r"\b(LDL|STL)\b"))


def problems_of_controls(nvcc, architecture):
    binary, source = BUILD / "controls.cubin", Path(__file__).with_name("controls.cu")
    subprocess.run([nvcc, "-cubin", f"-arch=sm_{architecture}", "-o", binary, source], check=True)
    found = {
        kernel.symbol: (divides_in_a_loop(kernel), uses_local_memory(kernel))
        for kernel in kernels(binary, architecture)
    }
    if found != {
        "divides_ints_in_a_loop": (True, False),
        "divides_longs_in_a_loop": (True, False),
        "divides_floats_in_a_loop": (False, False),
        "uses_local_memory": (False, True),
    }:
        yield f"the report misreads its control kernels: {found}"


def problems_of_kernel(kernel, budget):
    if kernel.n_registers > budget.registers:
        yield f"uses {kernel.n_registers} registers, but its budget is {budget.registers}"
    if uses_local_memory(kernel):
        yield "uses local memory"
    if budget.is_hot and divides_in_a_loop(kernel):
        yield "divides integers in a loop"
    yield from (f"has no {wanted}" for wanted in budget.instructions if not kernel.count(wanted))


def problems_of_quantised_loops(instances):
    counts = {}
    for kernel in instances:
        for kind, count in budgets.quantised_loops(kernel) if kernel.count(budgets.COPY_8) else ():
            counts[kind] = max(count, counts.get(kind, 0))
    figures = ", ".join(f"{kind} {count:.0f}" for kind, count in sorted(counts.items()))
    print(f"  instructions for 1024 weights: {figures}")
    if unmatched := counts.keys() ^ budgets.FORMATS:
        yield f"the quantised loops are not one for each format: {sorted(map(str, unmatched))}"
    for kind, count in counts.items():
        if count > kind.budget:
            yield f"the loop of {kind} takes {count:.0f} instructions, but may take {kind.budget}"


def problems_of_attention(instances):
    most = max(kernel.n_before(budgets.COMMIT) for kernel in instances)
    print(f"  most instructions until attention has asked for its first K/V: {most}")
    if most > (budget := budgets.MOST_BEFORE_KV):
        yield f"attention's first K/V takes {most} instructions, but may take {budget}"


def problems(module, architecture):
    print(f"sm_{architecture}")
    instances = {name: [] for name in budgets.BUDGETS}
    for kernel in kernels(module, architecture):
        name = next((name for name in instances if f"{len(name)}{name}" in kernel.symbol), None)
        if name is None:
            yield f"{kernel.symbol} has no budget"
            continue
        instances[name].append(kernel)
        for problem in problems_of_kernel(kernel, budgets.BUDGETS[name]):
            yield f"{kernel.symbol} {problem}"
    if missing := [name for name, found in instances.items() if not found]:
        yield f"these kernels are missing: {missing}"
        return
    registers = (f"{name} {max(k.n_registers for k in own)}" for name, own in instances.items())
    print(f"  most registers: {', '.join(registers)}")
    yield from problems_of_quantised_loops(instances["multiply_few"])
    yield from problems_of_attention(instances["attend_on_tensor_cores"])


def modules_by_architecture(nvcc):
    """Take the installed module for what it has, and build another for the rest."""
    installed = importlib.util.find_spec("kvext.ops._cuda").origin
    modules = dict.fromkeys(architectures(installed), installed)
    BUILD.mkdir(parents=True, exist_ok=True)
    if missing := [each for each in ARCHITECTURES if each not in modules]:
        targets = ";".join(f"{each}-real" for each in missing)
        defines = f"-DKVEXT_NVCC={nvcc}", f"-DCMAKE_CUDA_ARCHITECTURES={targets}"
        cmake_build(ROOT, BUILD, "_cuda", "-DCMAKE_BUILD_TYPE=Release", *defines)
        modules |= dict.fromkeys(missing, next(BUILD.glob("_cuda*.so")))
    return modules


def main():
    if not (nvcc := shutil.which("nvcc")):
        return "cuda-report needs nvcc 12.8 or later on the PATH"
    modules = modules_by_architecture(nvcc)
    found = [
        f"sm_{each}: {problem}"
        for each in ARCHITECTURES
        for problem in (*problems_of_controls(nvcc, each), *problems(modules[each], each))
    ]
    return "\n".join(found) or None


if __name__ == "__main__":
    sys.exit(main())
