"""Feeds damaged files to the readers that we wrote. Each must work, or raise our own error.

A case follows from its reader and its number alone, so it can be repeated. For a longer hunt:

    python -m tests.fuzz.readers build/fuzz --cases 100000 --seconds 600
"""

import argparse
import contextlib
import copy
import faulthandler
import io
import itertools
import json
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import gguf
import onnx
import psutil
import torch

import kvext
from kvext.cli.main import main as command
from kvext.errors import InputError
from kvext.saving import state_file

MEMORY_CAP = 2 << 30  # beyond what the imports take
CACHE = {"device": "cpu", "max_cache_bytes": 1 << 24}
NUMBERS = [0, 1, 2, 3, -1, -2, 8, 255, 2**24, 2**31 - 1, 2**31, 2**63, 10**30, 0.5, 1e-40, 1e39]
VALUES = [*NUMBERS, None, True, False, float("nan"), "", "x", "\0", "\ud800", "..", "a" * 5000]
VALUES += [[], [0], [None], [[]], [{}], {}, {"a": 1}, {"type": "x"}]


def damage_bytes(data, draw):
    data, at = bytearray(data), draw.randrange(min(len(data), draw.choice([64, 2000, 10**9])) + 1)
    noise = draw.choice([b"", b"\n", b'"', b"\xff\xfe", b"\xef\xbb\xbf", draw.randbytes(1)])
    data[at : at + draw.choice([0, 1, 1, 1, 8, len(data)])] = noise
    return bytes(data)


def places(value):
    """Every container inside a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(min(len(value), 3)):
            yield value, key
            yield from places(value[key])


def damage_json(value, draw):
    value = copy.deepcopy(value)
    for _ in range(draw.choice([1, 1, 2])):
        if found := list(places(value)):
            holder, key = draw.choice(found)
            if draw.random() < 0.15:
                del holder[key]
            else:
                is_near = isinstance(holder[key], int | float) and draw.random() < 0.6
                holder[key] = copy.deepcopy(draw.choice(NUMBERS if is_near else VALUES))
    return value


def damage_file(path, draw):
    if path.suffix == ".json" and draw.random() < 0.9:
        path.write_text(json.dumps(damage_json(json.loads(path.read_bytes()), draw)))
    else:
        path.write_bytes(damage_bytes(path.read_bytes(), draw))


def damage_graph(path, draw):
    model = onnx.load(path, load_external_data=False)
    node, stored = draw.choice(model.graph.node), draw.choice(model.graph.initializer)
    number = draw.choice([n for n in NUMBERS if isinstance(n, int) and n < 2**31])
    match draw.randrange(7):
        case 0 if node.input:
            names = [*draw.choice(model.graph.node).output, stored.name, ""]
            node.input[draw.randrange(len(node.input))] = draw.choice(names)
        case 1:
            del draw.choice([node.input, node.output, node.attribute, stored.dims])[-1:]
        case 2 if node.attribute:
            name = node.attribute.pop(draw.randrange(len(node.attribute))).name
            value = draw.choice([number, 2**40, 0.5, float("nan"), "x", [number]])
            node.attribute.append(onnx.helper.make_attribute(name, value))
        case 3 if stored.dims:
            stored.dims[draw.randrange(len(stored.dims))] = number
        case 4:
            stored.data_type = draw.choice([0, 1, 2, 6, 7, 8, 10, 16, 99])
        case 5 if stored.external_data:
            draw.choice(stored.external_data).value = draw.choice([str(number), "", "\0", "."])
        case _:
            node.op_type = draw.choice(model.graph.node).op_type
    path.write_bytes(model.SerializeToString())


def use(generator):
    for call in [
        generator.is_done,
        generator.get_next_tokens,
        lambda: generator.get_output("logits"),
        generator.generate_next_token,
        lambda: generator.fork().append_tokens([1], row=0),
        lambda: generator.score([1], row=0),
        lambda: generator.rewind_to(1),
        generator.get_logits,
    ]:
        with contextlib.suppress(InputError, kvext.CacheFullError):
            call()


def use_folder(folder):
    model = kvext.Model(folder, **CACHE)
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    generator.append_tokens([0, 1, 2], row=0)
    use(generator)
    tokenizer = kvext.Tokenizer(model)
    tokenizer.encode(tokenizer.apply_chat_template([{"role": "user", "content": "a"}]))


def configs(seeds, work, draw):
    shutil.copytree(draw.choice(sorted(seeds.glob("folder-*"))), work)
    damage_file(draw.choice([*sorted(work.iterdir()), *[work / "config.json"] * 6]), draw)
    use_folder(work)


def exports(seeds, work, draw):
    shutil.copytree(draw.choice(sorted(seeds.glob("export-*"))), work)
    if draw.random() < 0.6:
        damage_graph(work / "model.onnx", draw)
    else:
        damage_file(work / draw.choice(["genai_config.json"] * 3 + ["model.onnx"]), draw)
    use_folder(work)


def gguf_files(seeds, work, draw):
    """Damage falls in the header, where the lengths, shapes and types are."""
    data = bytearray((seed := draw.choice(sorted(seeds.glob("*.gguf")))).read_bytes())
    reader = gguf.GGUFReader(seed)
    field = draw.choice([*reader.fields.values(), *(t.field for t in reader.tensors[:8])])
    index = draw.randrange(min(len(field.parts), 9))
    at = field.offset + sum(part.nbytes for part in field.parts[:index])
    match draw.randrange(6):
        case 0:
            data = damage_bytes(data, draw)
        case 1:
            del data[at:]
        case _:
            size = min(field.parts[index].nbytes, 8)
            number = draw.choice([*(n for n in NUMBERS if isinstance(n, int)), draw.randrange(40)])
            data[at : at + size] = (number % 256**size).to_bytes(size, "little")
    work.with_suffix(".gguf").write_bytes(data)
    with warnings.catch_warnings(action="ignore"):
        use_folder(work.with_suffix(".gguf"))


def states(seeds, work, draw):
    """With a good checksum, as anyone can write one."""
    seed = draw.choice(sorted(seeds.glob("state-*")))
    folder = seeds / f"folder-{seed.name.partition('-of-')[2] or 'talker'}"
    with state_file.opened(seed) as (state, stored):
        tensors = {name: tensor.whole() for name, tensor in stored.items()}
    tensor = tensors.pop(name := draw.choice(sorted(tensors))).clone()
    match draw.randrange(8):
        case 0:
            pass
        case 1:
            tensors[name] = draw.choice([tensor[1:], tensor[:0], tensor[None], tensor.half()])
        case 2 | 3 if tensor.numel():
            value = draw.choice([-2, -1, 0, 1, 2, 30, 130, 8191, 2**31 - 1])
            tensors[name] = tensor
            tensor.view(-1)[draw.randrange(tensor.numel())] = value
        case _:
            tensors[name], state = tensor, damage_json(state, draw)
    with work.open("wb") as file:
        state_file.write(file, state, {k: state_file.Streamed.of(v) for k, v in tensors.items()})
    if draw.random() < 0.1:
        damage_file(work, draw)
    use(kvext.Generator.load(kvext.Model(folder, dtype="float32", **CACHE), work))


def batches(seeds, work, draw):
    """Whatever the lines hold, each gets a result, and a resumed run changes nothing."""
    lines = [{"prompt": "a", "id": 1}, {"prompt": [5, 6], "text": "b"}]
    lines += [{"messages": [{"role": "user", "content": "a"}]}]
    text = "\n".join(json.dumps(damage_json(line, draw)) for line in lines).encode()
    work.mkdir()
    source, target = work / "in", work / "out"
    source.write_bytes(damage_bytes(text, draw) if draw.random() < 0.5 else text)
    flags = ["generate", str(seeds / "folder-talker"), "--device=cpu", "--max-new-tokens=2"]
    flags += [f"--input={source}", f"--output={target}", "--resume", "--max-length=99"]
    if command(flags) and not target.exists():  # it no longer looks like JSON Lines
        return
    whole, given = target.read_bytes(), source.read_bytes().splitlines()
    results = [json.loads(line) for line in whole.splitlines()]
    assert len(results) == sum(bool(line.decode("utf-8-sig", "replace").strip()) for line in given)
    assert command(flags) == any("error" in result for result in results)
    assert target.read_bytes() == whole
    damage_file(target, draw)
    command(flags)


READERS = {reader.__name__: reader for reader in (configs, exports, gguf_files, states, batches)}


def cap_memory():
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + MEMORY_CAP] * 2)


def run_case(reader, number, seeds):
    """Whether the file was taken. It raises if the reader is at fault."""
    faulthandler.dump_traceback_later(30, exit=True, file=sys.__stderr__)
    try:
        with contextlib.redirect_stderr(io.StringIO()), tempfile.TemporaryDirectory() as folder:
            READERS[reader](seeds, Path(folder, "case"), random.Random(f"{reader} {number}"))
    except (InputError, kvext.CacheFullError):
        return False
    finally:
        faulthandler.cancel_dump_traceback_later()
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=Path, help="a folder that tests/fuzz/test_readers.py filled")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--cases", type=int, default=200, help="for each reader")
    parser.add_argument("--seconds", type=float, default=60, help="at most, for each reader")
    options, n_faults = parser.parse_args(), 0
    cap_memory()
    for reader in options.readers:
        end, taken = time.monotonic() + options.seconds, []
        numbers = range(options.first, options.first + options.cases)
        for number in itertools.takewhile(lambda _, end=end: time.monotonic() < end, numbers):
            try:
                taken.append(run_case(reader, number, options.seeds))
            except Exception:
                n_faults += 1
                print(f"FAULT in {reader} {number}: {traceback.format_exc(-3)[-900:]}", flush=True)
        print(f"{reader}: {sum(taken)} taken, {taken.count(False)} refused", flush=True)
    sys.exit(bool(n_faults))


if __name__ == "__main__":
    main()
