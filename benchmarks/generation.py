"""Prefill, decode, accuracy and memory on the CPU, beside onnxruntime-genai and llama.cpp."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import engines, peer, random_models, to_gguf
from benchmarks.engines import Engine, Genai, Recipe, Tokens
from benchmarks.measure import ReadBandwidth, hardware, medians, new_plot, print_table, seconds
from benchmarks.workload import SMOL_135M, prose

STEPS, KL_STEPS = 16, 128
REFERENCE = "onnxruntime-genai fp32"
# For each of our precisions: the peers in decode, and those in prefill. The fastest counts.
INT4_PEERS = ["llama.cpp Q4_0", "onnxruntime-genai int4"]
RIVALS = {
    "kvext default": (["llama.cpp F16"], [REFERENCE]),
    "kvext int8": (["llama.cpp Q8_0"], ["llama.cpp Q8_0"]),
    "kvext int4": (INT4_PEERS, INT4_PEERS),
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
    recipes = [Recipe("kvext", precision, folder) for precision in ("default", "int8", "int4")]
    for precision in "fp32", "int4":
        export = peer.export(folder, Path(f"{stem}-{precision}"), precision)
        recipes.append(Recipe("onnxruntime-genai", precision, export))
    for precision, path in to_gguf.files(folder, Path(f"{stem}-gguf")).items():
        recipes += [Recipe("llama.cpp", precision, path, flash) for flash in (False, True)]
    return recipes


def best_settings(speeds: dict[Recipe, float]) -> list[Recipe]:
    return list({recipe.name: recipe for recipe in sorted(speeds, key=speeds.get)}.values())


def prefill(loaded: dict[Recipe, Engine], prompt: Tokens, rounds: int) -> Figures:
    """After the first round, only each engine's best settings go on."""
    speeds, contenders = defaultdict(list), list(loaded)
    for _ in range(rounds):
        for recipe in contenders:
            loaded[recipe].start(len(prompt) + KL_STEPS + 1)
            speeds[recipe].append(len(prompt) / seconds(partial(loaded[recipe].append, prompt)))
        contenders = best_settings({recipe: speeds[recipe][0] for recipe in contenders})
    return {recipe.name: statistics.median(speeds[recipe]) for recipe in contenders}


def decode_speed(engine: Engine, prompt: Tokens) -> float:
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
        if not (recipe.flash and recipe._replace(flash=False) in loaded):
            engine.rewind(context)
            logits = []
            for token in text[context : context + KL_STEPS, None]:
                engine.append(token)
                logits.append(engine.logits().copy())
            found[recipe.name] = torch.tensor(np.array(logits)).double().log_softmax(1)
    exact = found[REFERENCE]
    return {name: float((exact.exp() * (exact - own)).sum(1).mean()) for name, own in found.items()}


def eight_rows(engine: Genai, text: Tokens, context: int, rounds: int) -> float:
    """Tokens a second, as a multiple of one row's."""
    contenders = {}
    for n_rows in 1, 8:
        prompts = np.stack([np.roll(text, -row)[:context] for row in range(n_rows)])
        rows = Genai(engine.library, engine.model)
        rows.start(context + STEPS + 2, batch_size=n_rows)
        rows.append(prompts)
        contenders[n_rows] = partial(decode_speed, rows, prompts)
    speeds = medians(contenders, rounds)
    return speeds[8] / speeds[1]


def peak_megabytes(recipe: Recipe, threads: int, prompt: Tokens) -> float:
    task = json.dumps([recipe, threads, prompt.tolist(), STEPS], default=str)
    command = [sys.executable, "-m", "benchmarks.engines"]
    return float(subprocess.check_output(command, input=task, text=True).split()[-1])


def limit(engine: Genai, context: int, bandwidth: float) -> float:
    """Tokens a second, if a step took only the time to read each weight and K/V byte once."""
    runtime = engine.model._loaded.runtime
    token_bytes = runtime.storage.page_bytes / runtime.rows.page_size
    return bandwidth / (runtime._decoder.backend.weight_bytes + context * token_bytes)


def plot(path: Path, title: str, speeds: dict[int, Figures], limits: dict[int, Figures]) -> None:
    figure, axes = new_plot("context, tokens", "decode, tokens a second")
    contexts = sorted(speeds)
    for colour, (ours, (rivals, _)) in enumerate(RIVALS.items()):
        names = [ours, *rivals, *[REFERENCE] * (ours == "kvext default")]
        for name, style in zip(names, ["o-", "s--", "^--"], strict=False):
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
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 512, 1024, 2048, 4096])
    parser.add_argument("--prefill-rounds", type=int, default=3)
    parser.add_argument("--decode-rounds", type=int, default=7)
    parser.add_argument("--speed-only", action="store_true", help="skip accuracy and memory")
    parser.add_argument("--plot", type=Path, default=Path("build/decode.png"))
    options = parser.parse_args()
    threads, rounds = options.threads, options.decode_rounds
    short, long = min(options.contexts), max(options.contexts)

    recipes = recipes_for(options.model)
    loaded = {recipe: engines.load(recipe, threads, long + KL_STEPS + 1) for recipe in recipes}
    ours = {recipe.name: loaded[recipe] for recipe in recipes if recipe.library == "kvext"}
    text = (
        prose(long + KL_STEPS) % ours["kvext default"].model._loaded.runtime.architecture.vocab_size
    )
    prefills, decodes, limits, bandwidth = {}, {}, {}, ReadBandwidth()
    for context in sorted(options.contexts, reverse=True):  # those between come by rewinding
        if context in (short, long):
            prefills[context] = prefill(loaded, text[:context], options.prefill_rounds)
        decodes[context] = decode(loaded, text[:context], rounds, bandwidth)
        rate = decodes[context]["memory"]
        limits[context] = {name: limit(engine, context, rate) for name, engine in ours.items()}

    columns = {f"prefill {n}": prefills[n] for n in (short, long)}
    columns |= {f"decode {n}": decodes[n] for n in (short, long)}
    if not options.speed_only:
        columns["KL"] = divergences(loaded, text, short)
        columns["peak MB"] = {
            recipe.name: peak_megabytes(recipe, threads, text[:long])
            for recipe in recipes
            if recipe.library != "llama.cpp"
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
    for name, (in_decode, in_prefill) in RIVALS.items():
        races = [
            (decodes[short], in_decode),
            (decodes[long], in_decode),
            (prefills[long], in_prefill),
        ]
        ratios = [f"{speed[name] / max(map(speed.get, rivals)):.2f}" for speed, rivals in races]
        shares = ", ".join(f"{decodes[n][name] / limits[n][name]:.0%}" for n in (short, long))
        megabytes = ours[name].model._loaded.runtime._decoder.backend.weight_bytes / 1e6
        rows.append([name, *ratios, shares, f"{megabytes:.0f}"])
    works = f"decode {short}", f"decode {long}", f"prefill {long}"
    print(
        f"\nBeside the fastest peer, with memory read at {decodes[short]['memory'] / 1e9:.0f} GB/s"
    )
    print_table(["engine", *works, "share of the limit", "weights, MB"], rows)
    gain = eight_rows(ours["kvext default"], text, short, rounds)
    print(f"\nEight rows decode {gain:.2f} times as many tokens a second as one")
    plot(options.plot, f"{options.model.split('/')[-1]}\n{hardware()}", decodes, limits)


def _cell(column: str, figure: float | None) -> str:
    return "" if figure is None else f"{figure:.2g}" if column == "KL" else f"{figure:.0f}"


if __name__ == "__main__":
    main()
