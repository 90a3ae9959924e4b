"""Speed, accuracy and memory on the CPU, beside other engines."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import earlier
from benchmarks.harness.measure import (
    ReadBandwidth,
    arithmetic_rate,
    hardware,
    medians,
    new_plot,
    print_table,
    seconds,
)
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers import engines, openvino, to_gguf
from benchmarks.peers.engines import Engine, Genai, Recipe, Tokens
from benchmarks.peers.openvino import OpenVino
from tests import peer, random_models

STEPS, KL_STEPS = 16, 128
PRECISIONS = "default", "int8", "int4"
REFERENCE = "onnxruntime-genai fp32"
# For each of our precisions, the peers. The fastest counts.
RIVALS = {
    "kvext default": ["llama.cpp F16", "ik_llama.cpp F16", "OpenVINO fp16", REFERENCE],
    "kvext int8": ["llama.cpp Q8_0", "ik_llama.cpp Q8_0", "OpenVINO int8"],
    "kvext int4": [
        "llama.cpp Q4_0",
        "ik_llama.cpp Q4_0",
        "OpenVINO int4",
        "onnxruntime-genai int4",
    ],
}
Figures = dict[str, float]  # by engine


def folder_of(model: str) -> Path:
    if model != "phi3-shape":
        return peer.hub_folder(model)
    folder = random_models.write(model, random_models.PHI3_MINI_AS_LLAMA)
    for name in "tokenizer.json", "tokenizer_config.json":  # the exporter insists on some
        shutil.copy(peer.hub_folder(SMOL_135M) / name, folder)
    return folder


def recipes_for(model: str) -> list[Recipe]:
    folder = folder_of(model)
    stem = peer.EXPORTS / model.replace("/", "--")
    recipes = [Recipe("kvext", precision, folder) for precision in PRECISIONS]
    for precision in "fp32", "int4":
        export = peer.export(folder, Path(f"{stem}-{precision}"), precision)
        recipes.append(Recipe("onnxruntime-genai", precision, export))
    for precision in openvino.PRECISIONS:
        export = openvino.export(folder, Path(f"{stem}-openvino-{precision}"), precision)
        recipes.append(Recipe("OpenVINO", precision, export))
    for precision, path in to_gguf.files(folder, Path(f"{stem}-gguf")).items():
        for library in "llama.cpp", "ik_llama.cpp":
            recipes += [Recipe(library, precision, path, flash) for flash in (False, True)]
    return recipes


def best_settings(speeds: dict[Recipe, float]) -> list[Recipe]:
    return list({recipe.name: recipe for recipe in sorted(speeds, key=speeds.get)}.values())


def prefill(loaded: dict[Recipe, Engine], prompt: Tokens, rounds: int) -> Figures:
    """After the first round, only each engine's best settings go on."""
    speeds, contenders = defaultdict(list), list(loaded)
    for _ in range(rounds):
        for recipe in contenders:
            if recipe.library == "kvext":
                speeds[recipe.name].append(arithmetic_rate(recipe.precision != "default"))
            loaded[recipe].start(len(prompt) + KL_STEPS + 1)
            speeds[recipe].append(len(prompt) / seconds(partial(loaded[recipe].append, prompt)))
        contenders = best_settings({recipe: speeds[recipe][0] for recipe in contenders})
    ours = [recipe.name for recipe in loaded if recipe.library == "kvext"]
    rates = {f"rate of {name}": statistics.median(speeds[name]) for name in ours}
    return rates | {recipe.name: statistics.median(speeds[recipe]) for recipe in contenders}


def operations(engine: Genai, context: int) -> float:
    """For each token of a prompt: what a plain pass has, short of the head."""
    arch = engine.model.core.runtime.architecture
    attention, mlp = arch.layers[0].mixer, arch.layers[0].feed_forward
    q_size = attention.n_heads * attention.head_dim
    n_weights = arch.hidden_size * (sum(attention.qkv_sizes) + q_size + 3 * mlp.size)
    return 2 * arch.n_layers * (n_weights + q_size * context)


def decode_speed(engine: Engine, prompt: Tokens) -> float:
    if isinstance(engine, OpenVino):
        return engine.decode_speed(prompt, STEPS)
    engine.rewind(prompt.shape[-1] - 1)
    engine.append(prompt[..., -1:].copy())
    engine.step()  # two of the libraries choose this one from logits that they already have
    return prompt.size / prompt.shape[-1] * STEPS / sum(seconds(engine.step) for _ in range(STEPS))


def decode(
    loaded: dict[Recipe, Engine], prompt: Tokens, rounds: int, bandwidth: ReadBandwidth
) -> Figures:
    contenders = {recipe: partial(decode_speed, e, prompt) for recipe, e in loaded.items()}
    speeds = medians(contenders | {"memory": bandwidth}, rounds)
    limit = {"memory": speeds.pop("memory")}
    return limit | {recipe.name: speeds[recipe] for recipe in best_settings(speeds)}


def divergences(loaded: dict[Recipe, Engine], text: Tokens, context: int) -> Figures:
    found = {}
    for recipe, engine in loaded.items():
        if isinstance(engine, OpenVino):
            logits = engine.logits_along(text[: context + KL_STEPS], context)
        elif recipe.flash and recipe._replace(flash=False) in loaded:
            continue
        else:
            engine.rewind(context)
            logits = []
            for token in text[context : context + KL_STEPS, None]:
                engine.append(token)
                logits.append(engine.logits().copy())
        found[recipe.name] = torch.tensor(np.array(logits)).double().log_softmax(1)
    exact = found[REFERENCE]
    return {name: float((exact.exp() * (exact - own)).sum(1).mean()) for name, own in found.items()}


def small_steps(engine: Genai, text: Tokens, context: int, rounds: int) -> list[str]:
    """A step of 2, 4, 8 and 16 tokens with all their logits, as a multiple of a step of one: in one
    row, as when a draft is checked, and then in that many rows."""

    def in_one_row(count: int) -> float:
        tokens = text[context : context + count + 1]  # the first one's logits are known
        return statistics.median(seconds(partial(engine.generator.score, tokens)) for _ in range(5))

    def in_rows(rows: Genai) -> float:
        return statistics.median(seconds(rows.step) for _ in range(5))

    engine.start(context + 17)
    engine.append(text[:context])
    races = {}
    for count in 1, 2, 4, 8, 16:
        rows = Genai(engine.library, engine.model)
        rows.start(context + 5 * rounds + 1, batch_size=count)
        rows.append(np.stack([np.roll(text, -row)[:context] for row in range(count)]))
        races |= {(0, count): partial(in_one_row, count), (1, count): partial(in_rows, rows)}
    times = medians(races, rounds)
    return [
        ", ".join(f"{times[way, n] / times[way, 1]:.2f}" for n in (2, 4, 8, 16)) for way in (0, 1)
    ]


def in_a_new_process(recipe: Recipe, threads: int, prompt: Tokens, n_steps: int) -> float:
    """With steps, its peak memory in MB; without, the seconds until its first token."""
    task, start = json.dumps([recipe, threads, prompt.tolist(), n_steps], default=str), time.time()
    command = [sys.executable, "-m", "benchmarks.peers.engines"]
    figure = float(subprocess.check_output(command, input=task, text=True).split()[-1])
    return figure if n_steps else figure - start


def beside_a_commit(folder: Path, text: Tokens, options: argparse.Namespace) -> None:
    """Print this checkout's speeds as multiples of those of `options.beside`."""
    short = text[: min(options.contexts)].tolist()
    long = text[: max(options.contexts)].tolist()
    works = {
        f"prefill {len(short)}": (options.decode_rounds, "prefill", short),
        f"prefill {len(long)}": (options.prefill_rounds, "prefill", long),
        f"decode {len(short)}": (3 * options.decode_rounds, "decode", short),
        f"decode {len(long)}": (options.decode_rounds, "decode", long),
        f"16 samples at {len(long)}": (options.prefill_rounds, "decode", long, 16),
    }
    rows = []
    roots = earlier.HERE, earlier.built(options.beside)
    for precision in options.weights:
        quantize = engines.quantize_of(precision)
        workers = [
            earlier.Worker(root, "plain_work.py", folder, options.threads, quantize)
            for root in roots
        ]
        for worker in workers:
            worker("load")
        row = [precision]
        for rounds, *call in works.values():
            now, then = medians({w: partial(w, *call) for w in workers}, rounds).values()
            row.append(f"{then / now:.2f}")
        rows.append(row)
    print_table(["weights", *works], rows)


def limit(engine: Genai, context: int, bandwidth: float) -> float:
    """Tokens a second, if a step took only the time to read each weight and K/V byte once."""
    runtime = engine.model.core.runtime
    token_bytes = runtime.storage.page_bytes / runtime.rows.page_size
    return bandwidth / (runtime.decoder.backend.weight_bytes + context * token_bytes)


def plot(path: Path, title: str, speeds: dict[int, Figures], limits: dict[int, Figures]) -> None:
    figure, axes = new_plot("context, tokens", "decode, tokens a second")
    contexts = sorted(speeds)
    our_engines = list(limits[contexts[0]])  # Only kvext's engines have limits.
    styles = "o-", "s--", "x--", "^--", "v--"
    for colour, ours in enumerate(our_engines):
        for name, style in zip([ours, *RIVALS[ours]], styles, strict=False):
            look = {"linewidth": 2.5} if name == ours else {"linewidth": 1, "markersize": 4}
            line = [speeds[context][name] for context in contexts]
            axes.plot(contexts, line, style, color=f"C{colour}", label=name, **look)
        axes.plot(contexts, [limits[context][ours] for context in contexts], f"C{colour}:")
    axes.plot([], [], "k:", label="kvext's bandwidth limit")
    axes.set(ylim=0, title=title)
    figure.legend(loc="outside right center", fontsize="small", frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M, help="a Llama-family hub id, or phi3-shape")
    parser.add_argument("--weights", nargs="+", default=PRECISIONS, choices=PRECISIONS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 512, 1024, 2048, 4096])
    parser.add_argument("--prefill-rounds", type=int, default=3)
    parser.add_argument("--decode-rounds", type=int, default=7)
    parser.add_argument("--speed-only", action="store_true", help="skip accuracy and memory")
    parser.add_argument("--beside", metavar="COMMIT", help="in place of the peers: that commit")
    parser.add_argument("--plot", type=Path, default=Path("build/decode.png"))
    options = parser.parse_args()
    threads, rounds = options.threads, options.decode_rounds
    short, long = min(options.contexts), max(options.contexts)

    if options.beside:
        folder = folder_of(options.model)
        text = prose(long) % json.loads((folder / "config.json").read_bytes())["vocab_size"]
        print(f"{options.model} on {hardware()}; speeds as multiples of {options.beside}'s")
        return beside_a_commit(folder, text, options)

    wanted = set() if options.speed_only else {REFERENCE}
    for precision in options.weights:
        wanted |= {f"kvext {precision}", *RIVALS[f"kvext {precision}"]}
    recipes = [recipe for recipe in recipes_for(options.model) if recipe.name in wanted]
    loaded = {recipe: engines.load(recipe, threads, long + KL_STEPS + 1) for recipe in recipes}
    ours = {recipe.name: loaded[recipe] for recipe in recipes if recipe.library == "kvext"}
    vocab_size = next(iter(ours.values())).model.core.runtime.architecture.vocab_size
    text = prose(long + KL_STEPS) % vocab_size
    prefills, decodes, limits, bandwidth = {}, {}, {}, ReadBandwidth()
    for context in sorted(options.contexts, reverse=True):  # those between come by rewinding
        if context in (short, long):
            n_rounds = options.prefill_rounds if context == long else rounds
            prefills[context] = prefill(loaded, text[:context], n_rounds)
        decodes[context] = decode(loaded, text[:context], rounds, bandwidth)
        rate = decodes[context]["memory"]
        limits[context] = {name: limit(engine, context, rate) for name, engine in ours.items()}

    columns = {f"prefill {n}": prefills[n] for n in (short, long)}
    columns |= {f"decode {n}": decodes[n] for n in (short, long)}
    if not options.speed_only:
        columns["KL"] = divergences(loaded, text, short)
        columns["first token, s"] = {
            recipe.name: in_a_new_process(recipe, threads, text[:short], 0)
            for recipe in recipes
            if not recipe.flash
        }
        columns["peak MB"] = {
            recipe.name: in_a_new_process(recipe, threads, text[:long], STEPS)
            for recipe in recipes
            if recipe.name in ("kvext default", "kvext int4", REFERENCE)
        }
    print(f"{options.model} on {hardware()}; tokens/s")
    print_table(
        ["engine", *columns],
        [
            [name, *(_cell(title, figures.get(name)) for title, figures in columns.items())]
            for name in dict.fromkeys(recipe.name for recipe in recipes)
        ],
    )
    rows = []
    for name in ours:
        races = decodes[short], decodes[long], prefills[short], prefills[long]
        ratios = [f"{speed[name] / max(map(speed.get, RIVALS[name])):.2f}" for speed in races]
        of_memory = [decodes[n][name] / limits[n][name] for n in (short, long)]
        of_arithmetic = [
            prefills[n][name] * operations(ours[name], n) / prefills[n][f"rate of {name}"]
            for n in (short, long)
        ]
        shares = (", ".join(f"{share:.0%}" for share in own) for own in (of_memory, of_arithmetic))
        rate = prefills[long][f"rate of {name}"] / 1e9
        megabytes = ours[name].model.core.runtime.decoder.backend.weight_bytes / 1e6
        rows.append([name, *ratios, *shares, f"{rate:.0f}", f"{megabytes:.0f}"])
    works = [f"{work} {n}" for work in ("decode", "prefill") for n in (short, long)]
    print(
        f"\nBeside the fastest peer, with memory read at {decodes[short]['memory'] / 1e9:.0f} GB/s"
    )
    print_table(["engine", *works, "of memory", "of arithmetic", "G/s", "weights, MB"], rows)
    print("\nA step of 2, 4, 8 and 16 tokens, beside a step of one")
    steps = [[name, *small_steps(engine, text, short, rounds)] for name, engine in ours.items()]
    print_table(["engine", "in one row", "in that many rows"], steps)
    plot(options.plot, f"{options.model.split('/')[-1]}\n{hardware()}", decodes, limits)


def _cell(column: str, figure: float | None) -> str:
    is_small = column in ("KL", "first token, s")
    return "" if figure is None else f"{figure:.2g}" if is_small else f"{figure:.0f}"


if __name__ == "__main__":
    main()
