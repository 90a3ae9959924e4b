"""Reads the kernels in a CUDA binary: their registers, their instructions and their loops."""

import functools
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import networkx
import nvidia

# An integer division starts from a reciprocal that is rounded up. No other code rounds that way.
DIVISION = r"I2F\S*\.RP"


class Instruction(NamedTuple):
    is_predicated: bool
    text: str


@dataclass
class Kernel:
    symbol: str
    n_registers: int
    local_bytes: int
    instructions: dict[int, Instruction]  # by address

    def count(self, pattern, addresses=None):
        """Return how many of the instructions, or of those at these addresses, match."""
        addresses = self.instructions if addresses is None else addresses
        search = re.compile(pattern).search
        return sum(bool(search(self.instructions[at].text)) for at in addresses)

    @functools.cached_property
    def flow(self):
        """A graph with an edge from each instruction to each that can run next."""
        graph = networkx.DiGraph()
        addresses = list(self.instructions)
        graph.add_nodes_from(addresses)
        for at, following in zip(addresses, [*addresses[1:], None], strict=True):
            is_predicated, text = self.instructions[at]
            # BRA.DIV is taken only by a warp whose lanes have diverged, which ours have not.
            is_jump = text.startswith("BRA") and not text.startswith("BRA.DIV")
            if (is_jump or text.startswith("CALL")) and _target(text) != at:
                graph.add_edge(at, _target(text))
            is_conditional = is_predicated or re.search(r"\bU?P\d", text)
            leaves = is_jump or text.startswith(("EXIT", "RET"))
            if following and (is_conditional or not leaves):
                graph.add_edge(at, following)
        return graph

    @functools.cached_property
    def loops(self):
        """The addresses in each outermost loop, with both sides of every branch in it."""
        return [loop for loop in networkx.strongly_connected_components(self.flow) if len(loop) > 1]

    def divides_in(self, addresses):
        """Return whether these instructions divide integers, or call a routine that does."""
        texts = (self.instructions[at].text for at in addresses)
        called = {_target(text) for text in texts if text.startswith("CALL")}
        routines = [{start} | networkx.descendants(self.flow, start) for start in called]
        # The compiler also leaves long loops by a CALL that never returns.
        routines = [own for own in routines if not self.count("^EXIT", own)]
        return any(self.count(DIVISION, own) for own in (addresses, *routines))

    def n_before(self, pattern):
        """Return the most instructions that can run up to the first one that matches. A loop on
        the way there could run any number, so it gives infinity."""
        last = next(at for at in self.instructions if self.count(pattern, [at]))
        flow = self.flow.copy()
        flow.remove_edges_from(list(flow.out_edges(last)))
        on_the_way = (networkx.descendants(flow, 0) | {0}) & networkx.ancestors(flow, last)
        paths = flow.subgraph(on_the_way).copy()
        if not networkx.is_directed_acyclic_graph(paths):
            return float("inf")
        return len(networkx.dag_longest_path(paths)) + 1


def _target(text):
    return int(re.findall(r"0x[0-9a-f]+", text)[-1], 16)


def _dump(binary, *options):
    tools = next(
        path.parent for folder in nvidia.__path__ for path in Path(folder).glob("*/bin/cuobjdump")
    )
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(["cuobjdump", *options, binary], env=environment, text=True)


def architectures(binary):
    """Return those that the binary has machine code for, such as 90."""
    return set(map(int, re.findall(r"\.sm_(\d+)\.cubin", _dump(binary, "-lelf"))))


def kernels(binary, architecture):
    """Yield each kernel that the binary has for that architecture, such as 90."""
    chosen = "-arch", f"sm_{architecture}"
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
    usage = {
        symbol: list(map(int, figures))
        for symbol, *figures in re.findall(pattern, _dump(binary, "-res-usage", *chosen))
    }
    _, *parts = re.split(r"Function : (\S+)", _dump(binary, "-sass", *chosen))
    for symbol, code in zip(parts[::2], parts[1::2], strict=True):
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([^;\n]+);", code)
        instructions = {
            int(address, 16): Instruction(bool(predicate), text.strip())
            for address, predicate, text in lines
        }
        n_registers, stack, local = usage[symbol]
        yield Kernel(symbol, n_registers, stack + local, instructions)
