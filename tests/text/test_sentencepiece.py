"""The oracle is onnxruntime-genai's tokenizer, on a vocabulary that transformers converted."""

import json
import shutil

import numpy as np
import pytest
import transformers

import kvext
from tests import peer
from tests.dropin.exports import exported
from tests.text.vocabularies import trained

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module", params=["as saved", "metaspace"])
def both(request, tmp_path_factory):
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("export")
    (source / "tokenizer.model").write_bytes(trained().serialized_model_proto())
    shutil.copytree(exported("phi3_128k").folder, folder, dirs_exist_ok=True)
    transformers.LlamaTokenizer.from_pretrained(source).save_pretrained(folder)
    theirs = peer.module().Tokenizer(peer.load(folder, 1))
    if request.param == "metaspace":  # the other way in which files take the first space off
        definition = json.loads((folder / "tokenizer.json").read_bytes())
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
        definition["decoder"]["decoders"] = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
        (folder / "tokenizer.json").write_text(json.dumps(definition))
    return kvext.Tokenizer(folder), theirs


def test_text_keeps_its_spaces_from_every_starting_token(both):
    word = trained().piece_to_id("▁the")
    for first in range(trained().vocab_size()):
        if trained().is_byte(first) and not 0 < int(trained().id_to_piece(first)[1:-1], 16) < 128:
            continue  # no character by itself
        # A special token alone is left out, because onnxruntime-genai makes U+FFFD of no text.
        for ids in [[first], [first, word], [word, 1, 2, first, word]][first < 3 :]:
            ours, theirs = (
                (each.decode(np.int32(ids)), list(map(each.create_stream().decode, ids)))
                for each in both
            )
            assert ours == theirs, ids


def test_a_character_without_a_piece_is_its_byte_token(both):
    ours, theirs = (
        [each.to_token_id(x) for x in ["\n", "\t", " ", "a", "日", "▁the"]] for each in both
    )
    assert ours == theirs
    assert ours[0] == trained().piece_to_id("<0x0A>")
