"""The time from a finished `import torch` to a chat's first token, by part, in new processes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import earlier
from benchmarks.harness.measure import hardware, print_table
from benchmarks.peers.engines import quantize_of
from tests import peer

_PARTS = ["import", "load", "first token"]
_PROGRAM = """
import json, sys, time
import torch

source, quantize, clock_name = json.loads(sys.argv[1])
clock = getattr(time, clock_name)
times = [clock()]
import kvext
times.append(clock())
model = kvext.Model(source, "cpu", quantize=quantize)
times.append(clock())
tokenizer = kvext.Tokenizer(model)
messages = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
generator = kvext.Generator(model, kvext.GeneratorParams(model))
generator.append_tokens(tokenizer.encode(tokenizer.apply_chat_template(messages)))
generator.generate_next_token()
assert tokenizer.decode(generator.get_next_tokens())
times.append(clock())
print(json.dumps([kvext.__file__, [end - start for start, end in zip(times, times[1:])]]))
"""


def start(root: Path, source: str, quantize: str | None, clock: str) -> list[float]:
    """Return the seconds of each part, and their total, with the kvext in `root`."""
    command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps([source, quantize, clock])]
    # An installed package has its byte code, so let a checkout keep its own.
    settings = {"PYTHONPATH": str(root), "PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output(command, env=os.environ | settings)
    package, seconds = json.loads(output)
    assert Path(package).is_relative_to(root), f"the process imported {package}, outside {root}"
    return [*seconds, sum(seconds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--beside", metavar="COMMIT_OR_FOLDER", help="another kvext to time")
    parser.add_argument("--weights", nargs="+", default=["default", "int4"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    options = parser.parse_args()
    # A hub id would add a request to the hub, which is not kvext's time.
    is_local = Path(options.model).exists()
    source = options.model if is_local else str(peer.hub_folder(options.model))
    roots = {"this": earlier.HERE}
    if options.beside:
        roots[options.beside] = earlier.built(options.beside)

    rows = []
    for weights in options.weights:
        quantize = quantize_of(weights)
        results: dict[str, list[list[float]]] = {name: [] for name in roots}
        for _ in range(1 + options.rounds):
            for name, root in roots.items():
                results[name].append(start(root, source, quantize, options.clock))
        for name, rounds in results.items():
            # The first round only fills the system's file cache, and Python's byte-code cache.
            parts = list(zip(*rounds[1:], strict=True))
            medians = [f"{statistics.median(part):.2f}" for part in parts]
            rows.append([weights, name, *medians, f"{min(parts[-1]):.2f}-{max(parts[-1]):.2f}"])
    print(f"{options.model} on {hardware()}; median seconds by {options.clock}")
    print_table(["weights", "kvext", *_PARTS, "total", "range"], rows)


if __name__ == "__main__":
    main()
