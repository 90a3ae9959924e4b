"""The divergence and size of `quantize="int4"` on three kinds of text."""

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


def log_probabilities(model: kvext.Model, tokens: Tokens) -> torch.Tensor:
    generator = kvext.Generator(model, kvext.GeneratorParams(model))
    generator.append_tokens(tokens)
    return torch.from_numpy(generator.get_output("logits")[0]).log_softmax(1)


def mean_divergence(exact: kvext.Model, rounded: kvext.Model, tokens: Tokens) -> float:
    p, q = (log_probabilities(model, tokens) for model in (exact, rounded))
    return float((p.exp() * (p - q)).sum(1).mean())


def main() -> None:
    encode = kvext.Tokenizer(SMOL_135M).encode
    code = encode(inspect.getsource(json.decoder))[400:912]
    texts = {"English": prose(512), "code": code, "German": encode(_GERMAN)}
    rows = []
    for name in SMOL_135M, SMOL_135M.replace("135", "360"):
        folder = peer.hub_folder(name)
        exact = kvext.Model(folder, "cpu", "float32")
        rounded = kvext.Model(folder, "cpu", quantize="int4")
        divergences = [f"{mean_divergence(exact, rounded, text):.3f}" for text in texts.values()]
        megabytes = rounded.core.runtime._decoder.backend.weight_bytes / 1e6
        rows.append([name, *divergences, f"{megabytes:.0f}"])
    print_table(["model", *texts, "weights, MB"], rows)


if __name__ == "__main__":
    main()
