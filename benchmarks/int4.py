"""The divergence and size of `quantize="int4"`, on three kinds of text and in chats."""

import inspect
import json.decoder

import torch

import kvext
from benchmarks.harness.measure import print_table
from benchmarks.harness.workload import SMOL_135M, prose
from benchmarks.peers.engines import Tokens
from tests import peer

_GERMAN = (
    "Am Rand des Dorfes steht eine alte Mühle, die seit vielen Jahren kein Korn mehr mahlt. Im "
    "Sommer kommen die Kinder dorthin, um im Bach zu spielen, und im Winter friert das Rad "
    "fest. Der letzte Müller hat erzählt, dass sein Großvater das Haus mit eigenen Händen "
    "gebaut habe. Heute überlegt die Gemeinde, ob sie daraus ein Museum machen soll. Dafür "
    "fehlt allerdings das Geld, denn zuerst muss die Schule ein neues Dach bekommen. Einige "
    "Nachbarn haben deshalb einen Verein gegründet. Sie treffen sich an jedem ersten Samstag im "
    "Monat, räumen den Hof auf und streichen die Fenster."
)
_ARGUMENTS = {"get_weather": "city", "get_price": "symbol", "search": "query"}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": {key: {"type": "string"}}}},
    }
    for name, key in _ARGUMENTS.items()
]
# Each question, with the tool's result if it needs one.
_QUESTIONS = {
    "What is the weather in Lima?": '{"sky": "foggy", "celsius": 17}',
    "Will I need an umbrella in Bergen?": '{"sky": "heavy rain", "celsius": 9}',
    "How much is a share of IBM?": '{"dollars": 231.5}',
    "Search for the height of the Eiffel Tower.": "It is 330 metres tall.",
    "Why is the sky blue?": "",
    "Write a Python function that reverses a list.": "",
    "Give me three tips for sleeping better.": "",
    "Write a short note that thanks a neighbour for watering my plants.": "",
}


def log_probabilities(model: kvext.Model, tokens: Tokens) -> torch.Tensor:
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    generator.append_tokens(tokens)
    return torch.from_numpy(generator.get_output("logits")[0]).log_softmax(1)


def divergences(exact: kvext.Model, rounded: kvext.Model, tokens: Tokens) -> torch.Tensor:
    """Return the KL divergence after each token."""
    p, q = (log_probabilities(model, tokens) for model in (exact, rounded))
    return (p.exp() * (p - q)).sum(1)


def mean_divergence(exact: kvext.Model, rounded: kvext.Model, tokens: Tokens) -> float:
    return float(divergences(exact, rounded, tokens).mean())


def in_chats() -> None:
    """Print Granite's divergence where it predicts a prompt, its own replies and its own calls."""
    folder = peer.hub_folder("ibm-granite/granite-4.0-350m")
    exact = kvext.Model(folder, "cpu", "float32")
    rounded = kvext.Model(folder, "cpu", quantize="int4")
    tokenizer = kvext.Tokenizer(exact)
    text = kvext.Tokenizer(SMOL_135M).decode(prose(512))
    found = {"prose": [divergences(exact, rounded, tokenizer.encode(text))]}
    for question in _QUESTIONS:
        messages = [{"role": "user", "content": question}]
        tools = _TOOLS if _QUESTIONS[question] else None
        for _ in range(2 if tools else 1):
            prompt = tokenizer.encode_chat(messages, tools=tools).tolist()
            reply = exact.chat(messages, tools=tools, max_new_tokens=64)
            each = divergences(exact, rounded, prompt + reply.tokens)
            found.setdefault("prompts", []).append(each[: len(prompt) - 1])
            kind = "calls" if reply.tool_calls else "replies"
            found.setdefault(kind, []).append(each[len(prompt) - 1 :])
            messages += [reply.message, {"role": "tool", "content": _QUESTIONS[question]}]
    joined = {kind: torch.cat(parts) for kind, parts in found.items()}
    rows = [[kind, str(len(each)), f"{each.mean():.3f}"] for kind, each in joined.items()]
    print_table(["Granite 4's tokens", "number", "mean KL"], rows)


def main() -> None:
    encode = kvext.Tokenizer(SMOL_135M).encode
    code = encode(inspect.getsource(json.decoder))[400:912]
    texts = {"English": prose(512), "code": code, "German": encode(_GERMAN)}
    rows = []
    for name in SMOL_135M, SMOL_135M.replace("135", "360"):
        folder = peer.hub_folder(name)
        exact = kvext.Model(folder, "cpu", "float32")
        rounded = kvext.Model(folder, "cpu", quantize="int4")
        figures = [f"{mean_divergence(exact, rounded, text):.3f}" for text in texts.values()]
        megabytes = rounded.core.runtime.decoder.backend.weight_bytes / 1e6
        rows.append([name, *figures, f"{megabytes:.0f}"])
    print_table(["model", *texts, "weights, MB"], rows)
    in_chats()


if __name__ == "__main__":
    main()
