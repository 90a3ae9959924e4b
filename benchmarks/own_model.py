"""A user's own attention code with four kinds of cache, then a transformers model with two."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import kvext
from benchmarks.harness.measure import hardware, medians, new_plot, print_table, seconds
from benchmarks.harness.workload import SMOL_135M
from kvext.integrations.transformers import KvextCache
from tests import peer

N_LAYERS, N_HEADS, N_KV_HEADS, HEAD_DIM = 30, 9, 3, 64  # SmolLM2-135M's
STEPS = 8
OURS, PREALLOCATED = "PagedCache.attend", "preallocated, SDPA"
sdpa = partial(scaled_dot_product_attention, enable_gqa=True)


def layer_steps(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Each way for one layer to attend with the last token. Calls leave the caches as they were."""
    new_q, new_k, new_v = (x[:, :, -1:].clone() for x in (q, k, v))
    old_k, old_v = (x[:, :, :-1].clone() for x in (k, v))
    length = k.shape[2]
    room_k, room_v = (torch.cat([x, x], 2) for x in (k, v))
    [layer] = kvext.PagedCache(1, N_KV_HEADS, HEAD_DIM)
    layer.update(k, v)

    def paged() -> Tensor:
        layer.storage.truncate(length - 1)  # a real decode step has no trim to pay for
        return layer.attend(new_q, new_k, new_v)

    def preallocated() -> Tensor:
        room_k[:, :, length - 1 : length], room_v[:, :, length - 1 : length] = new_k, new_v
        return sdpa(new_q, room_k[:, :, :length], room_v[:, :, :length])

    return {
        "no cache": lambda: sdpa(q, k, v, is_causal=True)[:, :, -1:],
        "torch.cat": lambda: sdpa(
            new_q, torch.cat([old_k, new_k], 2), torch.cat([old_v, new_v], 2)
        ),
        PREALLOCATED: preallocated,
        OURS: paged,
    }


def attention_times(context: int, rounds: int) -> tuple[dict[str, float], float]:
    """Seconds a token for all layers' attention, and our greatest error against float64."""
    q = torch.randn(1, N_HEADS, context, HEAD_DIM)
    k, v = torch.randn(2, 1, N_KV_HEADS, context, HEAD_DIM)
    layers = [layer_steps(q, k, v) for _ in range(N_LAYERS)]
    exact = sdpa(q[:, :, -1:].double(), k.double(), v.double())
    errors = {name: float((step() - exact).abs().max()) for name, step in layers[0].items()}
    assert all(error < 1e-4 for error in errors.values()), errors

    def token(name: str) -> float:
        if name == "no cache":  # bound by arithmetic, so one layer stands for all
            return N_LAYERS * seconds(layers[0][name])
        return statistics.median(
            seconds(lambda: [layer[name]() for layer in layers]) for _ in range(3)
        )

    return medians({name: partial(token, name) for name in errors}, rounds), errors[OURS]


def transformers_speeds(repository: str, context: int, rounds: int) -> list[str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        peer.hub_folder(repository), dtype=torch.float32
    )
    tokens = torch.randint(model.config.vocab_size, (1, context + STEPS))
    caches = {"sdpa": transformers.DynamicCache(config=model.config)}
    model(tokens[:, :context], past_key_values=caches["sdpa"], logits_to_keep=1)
    caches["kvext"] = KvextCache(model.config)
    for index, layer in enumerate(caches["sdpa"].layers):
        caches["kvext"].update(layer.keys, layer.values, index)
    logits = {}

    def decode(attention: str) -> float:
        def step(token: Tensor) -> None:
            logits[attention] = model(token, past_key_values=caches[attention]).logits

        model.set_attn_implementation(attention)
        times = [seconds(partial(step, token)) for token in tokens[:, context:].split(1, 1)]
        caches[attention].crop(-STEPS)
        return 1 / statistics.mean(times)

    speed = medians({name: partial(decode, name) for name in caches}, rounds)
    theirs, ours, error = speed["sdpa"], speed["kvext"], (logits["sdpa"] - logits["kvext"]).abs()
    return [f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}", f"{error.max():.0e}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--contexts", type=int, nargs="+", default=[128, 512, 1024, 2048, 4096])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", type=Path, default=Path("build/own-model.png"))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    results = {context: attention_times(context, options.rounds) for context in options.contexts}
    names = list(results[options.contexts[0]][0])
    print(f"{hardware()}; float32; milliseconds a token in {N_LAYERS} layers' attention")
    print_table(
        ["context", *names, "ratio to preallocated", "error"],
        [
            [
                str(context),
                *(f"{time * 1e3:.1f}" for time in times.values()),
                f"{times[PREALLOCATED] / times[OURS]:.2f}",
                f"{error:.0e}",
            ]
            for context, (times, error) in results.items()
        ],
    )
    figure, axes = new_plot("context, tokens", "attention in 30 layers, ms a token")
    for name in names:
        axes.plot(list(results), [t[name] * 1e3 for t, _ in results.values()], "o-", label=name)
    axes.set(yscale="log", title=hardware())
    axes.legend()
    figure.savefig(options.plot)

    context = max(options.contexts)
    print(f"\nSmolLM2-135M under transformers at {context}; tokens/s")
    row = transformers_speeds(SMOL_135M, context, options.rounds)
    print_table(["DynamicCache, SDPA", "KvextCache, kvext", "ratio", "logit error"], [row])


if __name__ == "__main__":
    main()
