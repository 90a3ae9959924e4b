"""The divergence and size of `quantize="int4"` on three kinds of text, beside an earlier commit."""

import argparse
import inspect
import json.decoder
from pathlib import Path

import kvext
from benchmarks.harness import earlier
from benchmarks.harness.measure import print_table
from benchmarks.harness.workload import SMOL_135M, prose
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", default=earlier.FIRST_RELEASE, metavar="COMMIT")
    commit, rows = parser.parse_args().beside, []
    file, encode = (
        Path(earlier.__file__).with_name("plain_work.py"),
        kvext.Tokenizer(SMOL_135M).encode,
    )
    code = encode(inspect.getsource(json.decoder))[400:912]
    texts = {"English": prose(512), "code": code, "German": encode(_GERMAN)}
    for model in SMOL_135M, SMOL_135M.replace("135", "360"):
        for name, root in {"this": earlier.HERE, commit: earlier.built(commit)}.items():
            worker = earlier.Worker(root, file, peer.hub_folder(model), 2, "int4")
            *divergences, size = worker("divergences", [text.tolist() for text in texts.values()])
            rows.append([model, name, *(f"{kl:.3f}" for kl in divergences), f"{size / 1e6:.0f}"])
    print_table(["model", "commit", *texts, "weights, MB"], rows)


if __name__ == "__main__":
    main()
