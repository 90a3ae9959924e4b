"""The cache on disk: the first token after a restart, beside llama-server's slot files; the cost of
writing; and look-ups in a large folder. Dropping files from the system's cache needs Linux."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import torch

import kvext
from benchmarks.harness import servers
from benchmarks.harness.measure import hardware, medians, print_table, seconds
from benchmarks.harness.workload import prose
from benchmarks.serving import with_vocabulary
from kvext.disk.folder import Folder
from tests import peer

SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
N_ASKED, N_LOOKED_UP, PAGES_IN_A_FILE = 16, 256, 6
TURN_TOKENS = 16  # Short turns keep the machine's drift out of a ratio of decode speeds.
PARTS = ["first-token", "llama", "writing", "scale"]


class Answer(NamedTuple):
    seconds: float
    processor_seconds: float
    token: int
    n_computed: int


def prompt(n_tokens: int, question: int) -> list[int]:
    """Return the document, followed by one of several questions."""
    text = prose(n_tokens + N_ASKED * (question + 1)).tolist()
    return text[:n_tokens] + text[-N_ASKED:]


def new_generator(model: kvext.Model) -> kvext.Generator:
    params = kvext.GeneratorParams(model)
    params.set_search_options(min_length=model.context_length)
    return kvext.Generator(model, params)


def own_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def drop_from_system_cache(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def answer(
    options: argparse.Namespace, question: int, cache_dir: Path | None, is_cold: bool
) -> Answer:
    torch.set_num_threads(options.threads)
    model = kvext.Model(peer.hub_folder(options.model), "cpu", cache_dir=cache_dir)
    tokens, generator = prompt(options.tokens, question), new_generator(model)
    if cache_dir and is_cold:
        drop_from_system_cache(own_files(cache_dir))
    start, processor_start = time.perf_counter(), time.process_time()
    generator.append_tokens(tokens)
    generator.generate_next_token()
    times = time.perf_counter() - start, time.process_time() - processor_start
    return Answer(*times, int(generator.get_next_tokens()[0]), model.cache_stats().computed_tokens)


def in_a_new_process(work: Callable[[], Answer]) -> Answer:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def first_token(options: argparse.Namespace, cache_dir: Path) -> None:
    in_a_new_process(partial(answer, options, 0, cache_dir, False))
    files = own_files(cache_dir)
    n_bytes = sum(path.stat().st_size for path in files)
    computed, warm, cold, plain_reads = [], [], [], []
    for number in range(options.rounds):
        # A question that was asked before would itself be cached, so each run has a new one.
        ask = partial(answer, options, 1 + 2 * number)
        computed.append(in_a_new_process(partial(ask, None, False)))
        warm.append(in_a_new_process(partial(ask, cache_dir, False)))
        cold.append(in_a_new_process(partial(answer, options, 2 + 2 * number, cache_dir, True)))
        assert warm[-1].token == computed[-1].token
        assert warm[-1].n_computed == cold[-1].n_computed == N_ASKED + options.tokens % 16
        drop_from_system_cache(files)
        plain_reads.append(seconds(lambda: [len(path.read_bytes()) for path in files]))
    slowest = statistics.median(each.seconds for each in computed)
    rows = []
    for name, answers in {"computed": computed, "read": warm, "read, dropped": cold}.items():
        wall = statistics.median(each.seconds for each in answers)
        processor = statistics.median(each.processor_seconds for each in answers)
        rows.append([name, f"{wall:.3g}", f"{slowest / wall:.3g}", f"{processor:.3g}"])
    print_table(["kvext's document", "s to the first token", "times as soon", "processor s"], rows)
    plain = statistics.median(plain_reads)
    print(f"A plain read of its {n_bytes / 1e6:.0f} MB takes {plain:.3g} s", end=" ")
    print(f"({n_bytes / 1e6 / plain:.0f} MB/s).")


def llama(options: argparse.Namespace, slots: Path) -> None:
    gguf = with_vocabulary(peer.hub_folder(options.model), into=slots)
    command = [options.llama_server, "-m", gguf, "--threads", options.threads, "--log-disable"]
    command += ["--parallel", 1, "--ctx-size", options.tokens + 256, "--slot-save-path", slots]

    def post(url: str, body: dict[str, object]) -> dict:
        return httpx.post(url, json=body, timeout=3600, trust_env=False).raise_for_status().json()

    def ask(url: str, question: int) -> int:
        body = {"prompt": prompts[question], "n_predict": 1, "temperature": 0}
        return post(f"{url}/completion", body)["timings"]["prompt_n"]

    def slot(url: str, action: str) -> None:
        post(f"{url}/slots/0?action={action}", {"filename": "slot"})

    def restored(is_cold: bool) -> float:
        with servers.running(*command) as server:
            if is_cold:
                drop_from_system_cache([slots / "slot"])
            start = time.perf_counter()
            slot(server.url, "restore")
            assert ask(server.url, 1) <= N_ASKED
            return time.perf_counter() - start

    prompts = [prompt(options.tokens, question) for question in range(2)]
    with servers.running(*command) as server:
        times = {"computed": seconds(partial(ask, server.url, 0))}
        saving = seconds(partial(slot, server.url, "save"))
    contenders = {
        "restored": partial(restored, False),
        "restored, dropped": partial(restored, True),
    }
    times |= medians(contenders, options.rounds)
    rows = [[name, f"{own:.3g}", f"{times['computed'] / own:.3g}"] for name, own in times.items()]
    print_table(["llama-server's document", "s to the first token", "times as soon"], rows)
    print(f"Saving its {(slots / 'slot').stat().st_size / 1e6:.0f} MB takes {saving:.3g} s.")


def writing(options: argparse.Namespace, cache_dir: Path) -> None:
    source = peer.hub_folder(options.model)
    models = [kvext.Model(source, "cpu", cache_dir=own) for own in (None, cache_dir)]
    ratios: dict[tuple[str, str], list[float]] = {}

    def timed(work: Callable[[], object]) -> np.ndarray:
        start = time.process_time()
        return np.array([seconds(work), time.process_time() - start])

    def run(model: kvext.Model, work: Callable[[], object]) -> np.ndarray:
        return timed(lambda: (work(), model.flush_cache()))

    def decode(generator: kvext.Generator) -> None:
        for _ in range(TURN_TOKENS):
            generator.generate_next_token()

    for number in range(options.rounds):
        order = models[::-1] if number % 2 else models
        tokens = [100 + number, *prose(options.tokens - 1)]
        generators = {model: new_generator(model) for model in order}
        times = {}
        for model, generator in generators.items():
            model.release_cache()
            times[model, "prefill"] = run(model, partial(generator.append_tokens, tokens))
            times[model, "decode"] = np.zeros(2)
        for _ in range(0, options.new_tokens, TURN_TOKENS):
            for model, generator in generators.items():
                times[model, "decode"] += run(model, partial(decode, generator))
        for generator in generators.values():
            generator.close()
        for work in "prefill", "decode":
            shares = times[models[0], work] / times[models[1], work]
            for clock, share in zip(("wall", "processor"), shares, strict=True):
                ratios.setdefault((work, clock), []).append(share)
    rows = [
        [work, clock, *(f"{pick(own):.1%}" for pick in (statistics.median, min, max))]
        for (work, clock), own in ratios.items()
    ]
    print_table(["while writing", "clock", "of the speed without", "least", "most"], rows)


def scale(options: argparse.Namespace, root: Path) -> None:
    def filled(n_pages: int) -> tuple[Path, list[bytes]]:
        folder, keys = Folder(root / str(n_pages), None), [os.urandom(32) for _ in range(n_pages)]
        for at in range(0, n_pages, PAGES_IN_A_FILE):
            pages = dict.fromkeys(keys[at : at + PAGES_IN_A_FILE], np.zeros(64, np.uint8))
            assert folder.write(pages, None, 0)
        return folder.path.parent, keys[n_pages // 2 :][:N_LOOKED_UP]

    def look_up(cache_dir: Path, keys: list[bytes]) -> None:
        assert Folder(cache_dir, None).look_up(lambda catalog: all(map(catalog.place, keys)))

    def open_folder(cache_dir: Path, _: list[bytes]) -> None:
        Folder(cache_dir, None).open()

    folders = {n_pages: filled(n_pages) for n_pages in (options.pages // 10, options.pages)}
    rows = []
    for name, work in {
        f"a look-up of {N_LOOKED_UP} pages": look_up,
        "opening": open_folder,
    }.items():
        contenders = {n: partial(seconds, partial(work, *own)) for n, own in folders.items()}
        small, large = medians(contenders, 5 * options.rounds).values()
        rows.append([name, f"{small * 1e3:.3g}", f"{large * 1e3:.3g}", f"{large / small:.2f}"])
    print_table(["work", *(f"ms among {n:,} pages" for n in folders), "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default=SMOL_360M, help="one with SmolLM2's vocabulary")
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary one)")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--pages", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print(f"{options.model} on {hardware()}")
    parts = dict(zip(PARTS, [first_token, llama, writing, scale], strict=True))
    for name in options.parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            print()
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
